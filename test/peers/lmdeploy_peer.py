"""Calls the server at the given URL through lmdeploy's APIClient, and prints what came back as JSON."""

import importlib.metadata
import json
import logging
import runpy
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

url, threads = sys.argv[1], int(sys.argv[2])

# The client's file runs as released. The package around it would import PyTorch, and is asked only for a logger.
sys.modules["lmdeploy"] = types.ModuleType("lmdeploy")
sys.modules["lmdeploy.utils"] = types.SimpleNamespace(get_logger=logging.getLogger)
source = importlib.metadata.distribution("lmdeploy").locate_file("lmdeploy/serve/openai/api_client.py")
APIClient = runpy.run_path(str(source))["APIClient"]

client = APIClient(url, api_key="key")
[model] = client.available_models
all_started = threading.Barrier(threads)


def chat(index):
    all_started.wait()
    messages = [{"role": "user", "content": "你是谁"}]
    outputs = client.chat_completions_v1(model, messages, stream=index % 2 == 0, max_tokens=24, seed=index)
    choices = [choice for output in outputs for choice in output["choices"]]
    return {
        "text": "".join((choice.get("delta") or choice["message"])["content"] for choice in choices),
        "finishes": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
    }


with ThreadPoolExecutor(threads) as pool:
    chats = list(pool.map(chat, range(threads)))

[completion] = client.completions_v1(model, "你是谁", max_tokens=5, top_k=1, ignore_eos=True)
[raw_chat] = client.chat_completions_v1(model, "你是谁", max_tokens=5, top_k=1, ignore_eos=True)
json.dump({"chats": chats, "completion": completion, "rawChat": raw_chat, "encoded": client.encode("你是谁")}, sys.stdout)
