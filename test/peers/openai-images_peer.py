"""Sends two image files to the server at the given URL through the openai SDK, and prints what came back as JSON."""

import base64
import json
import sys
from pathlib import Path

import openai

url, *paths = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
settings = dict(model=client.models.list().data[0].id, temperature=0, max_tokens=8)


def image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"}}


photo, other = [Path(path).read_bytes() for path in paths]
question = {"role": "user", "content": [image_part(photo), {"type": "text", "text": "What is it?"}]}
history = [question, {"role": "assistant", "content": "A photo."}, {"role": "user", "content": [image_part(other)]}]
replies = {"first": client.chat.completions.create(**settings, messages=[question]).to_dict()}
with client.chat.completions.stream(**settings, messages=history, stream_options={"include_usage": True}) as stream:
    stream.until_done()
    replies["followUp"] = stream.current_completion_snapshot.to_dict(warnings=False)
try:
    client.chat.completions.create(**settings, messages=[{"role": "user", "content": [image_part(photo[:-40])]}])
except openai.APIStatusError as error:
    replies["refusal"] = [type(error).__name__, error.param]
json.dump(replies, sys.stdout)
