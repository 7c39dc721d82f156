"""Scores a small multiple-choice task with lm-evaluation-harness, through a server and through transformers."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

url, folder = sys.argv[1:]

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Ghana": "Accra"}
QUESTIONS = [(f"What is the capital of {country}?", list(CAPITALS.values()), at) for at, country in enumerate(CAPITALS)]
QUESTIONS += [(f"What is {n} times 7?", [f"It is {7 * n + error}." for error in (-7, 0, 1)], 1) for n in range(3, 9)]


def score(tasks, backend, **model_args):
    with contextlib.redirect_stdout(sys.stderr):
        output = simple_evaluate(model=backend, model_args=model_args, tasks=["quiz"], task_manager=tasks, batch_size=4, bootstrap_iters=0)
    samples = sorted(output["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    return {"accuracy": output["results"]["quiz"]["acc,none"], "choices": [sample["filtered_resps"] for sample in samples]}


with tempfile.TemporaryDirectory() as scratch:
    data = Path(scratch, "quiz.jsonl")
    data.write_text("\n".join(json.dumps(dict(zip(["question", "choices", "label"], row))) for row in QUESTIONS))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": scratch},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    Path(scratch, "quiz.yaml").write_text(json.dumps(task))
    tasks = TaskManager(include_path=scratch, include_defaults=False)
    served = score(tasks, "local-completions", base_url=f"{url}/v1/completions", model="tiny", tokenizer=folder)
    local = score(tasks, "hf", pretrained=folder, dtype="float32", device="cpu")
    print(json.dumps({"served": served, "local": local}))
