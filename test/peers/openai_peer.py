"""Calls the server at the given URL through the openai SDK and Prometheus's parser, and prints what came back as JSON."""

import json
import sys
from urllib.request import urlopen

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

url = sys.argv[1]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
[model] = [each.id for each in client.models.list()]
sampling = dict(model=model, seed=7, n=2, max_tokens=12, extra_body={"ignore_eos": True, "top_k": 20})
chat = dict(sampling, messages=[{"role": "user", "content": "你是谁"}], logprobs=True, top_logprobs=2)
with_usage = {"include_usage": True}


def valid(schema, reply):
    """The SDK builds its objects unchecked."""
    return schema.model_validate(reply.to_dict()).to_dict()


def refusal(call):
    try:
        call()
    except openai.APIStatusError as error:
        return [type(error).__name__, error.param]


with client.chat.completions.stream(**chat, stream_options=with_usage) as stream:
    for event in stream:
        if event.type == "chunk":
            valid(ChatCompletionChunk, event.chunk)
    assembled = stream.current_completion_snapshot.to_dict(warnings=False)

replies = {
    "model": client.models.retrieve(model).id,
    "chat": valid(ChatCompletion, client.chat.completions.create(**chat)),
    "assembledChat": assembled,
    "completion": valid(Completion, client.completions.create(**sampling, prompt=["Hello", "你是谁"], logprobs=2)),
    "completionChunks": [
        chunk.to_dict()
        for chunk in client.completions.create(**sampling, prompt=[1, 2, 3], stream=True, stream_options=with_usage)
    ],
    "refusals": [
        refusal(lambda: client.with_options(api_key="wrong").chat.completions.create(**chat)),
        refusal(lambda: client.chat.completions.create(**dict(chat, model="absent"))),
        refusal(lambda: client.chat.completions.create(**chat, stream=True, temperature=-1)),
        refusal(lambda: client.chat.completions.create(**chat, modalities=["audio"])),
    ],
}
families = text_string_to_metric_families(urlopen(f"{url}/metrics").read().decode())
replies["metrics"] = {family.name: {"type": family.type, "labels": family.samples[0].labels} for family in families}
json.dump(replies, sys.stdout)
