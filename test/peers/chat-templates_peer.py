"""Renders chat templates with transformers: `chat-templates_peer.py JOB`, where JOB is a JSON file.

The job has `cases`, the `specialTokens`, the time `now`, and `folders` to search for templates beside
this environment's packages. Prints each template's source and its outputs, with null where rendering raised.
"""

import json
import sys
import sysconfig
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

JOB = json.loads(Path(sys.argv[1]).read_text())
chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.fromisoformat(JOB["now"]))
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **JOB["specialTokens"])


def render(source, case):
    kwargs = {"add_generation_prompt": True, **case.get("kwargs", {})}
    try:
        return TOKENIZER.apply_chat_template(case["messages"], chat_template=source, tokenize=False, **kwargs)
    except Exception:
        return None


def find_templates():
    packages = Path(sysconfig.get_path("purelib"))
    folders = [packages / "trl", packages / "axolotl", *map(Path, JOB["folders"])]
    # As bytes, so that line ends reach both renderers as they were published.
    return {str(path): path.read_bytes().decode() for folder in folders for path in sorted(folder.rglob("*.jinja"))}


print(
    json.dumps(
        [
            {"name": name, "source": source, "outputs": [render(source, case) for case in JOB["cases"]]}
            for name, source in find_templates().items()
        ]
    )
)
