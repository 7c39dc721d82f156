"""Import this first. It lets MII's client, stubs and servers load without its engine, which needs a GPU."""

import importlib.util
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

for name in ["deepspeed", "torch", "transformers", "huggingface_hub", "mii.config"]:
    sys.modules[name] = MagicMock()

# These packages' own __init__ would import the engine.
root = Path(importlib.util.find_spec("mii").origin).parent
for name in ["mii", "mii.backend", "mii.batching"]:
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(root.joinpath(*name.split(".")[1:]))]

from mii.backend.client import MIIClient
from mii.constants import TaskType


def deployment(**fields):
    return types.SimpleNamespace(task=TaskType.TEXT_GENERATION, **fields)


def client(port):
    return MIIClient(types.SimpleNamespace(model_conf=deployment(), port_number=int(port)), "127.0.0.1")
