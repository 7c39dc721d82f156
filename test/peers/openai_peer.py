"""Calls the server at the given URL through the openai SDK and Prometheus's parser, and prints what came back as JSON."""

import datetime
import enum
import json
import sys
import uuid
from typing import Literal
from urllib.request import urlopen

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from pydantic import UUID4, BaseModel, Field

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


class Unit(enum.Enum):
    kilogram = "kg"
    litre = "l"


class Item(BaseModel):
    name: str = Field(max_length=12, description="What it is called")
    amount: float = Field(gt=0, le=100)
    unit: Unit = Field(description="A description makes the SDK inline this reference")
    part: "Item | None"


class Card(BaseModel):
    kind: Literal["card"]
    last_digits: str = Field(pattern=r"^\d{4}$")


class Cash(BaseModel):
    kind: Literal["cash"]
    change: int | None = Field(default=None, multiple_of=5)


class Order(BaseModel):
    id: uuid.UUID
    buyer: UUID4
    placed: datetime.datetime
    due: datetime.date | None
    items: list[Item] = Field(min_length=1, max_length=2)
    payment: Card | Cash = Field(discriminator="kind")
    position: tuple[int, bool]


order = dict(model=model, seed=7, n=5, max_tokens=2000, messages=chat["messages"], response_format=Order)
orders = client.chat.completions.parse(**order)
with client.chat.completions.stream(**order) as stream:
    streamed_orders = stream.get_final_completion()

with client.chat.completions.stream(**chat, stream_options=with_usage) as stream:
    for event in stream:
        if event.type == "chunk":
            valid(ChatCompletionChunk, event.chunk)
    assembled = stream.current_completion_snapshot.to_dict(warnings=False)

replies = {
    "model": client.models.retrieve(model).id,
    "chat": valid(ChatCompletion, client.chat.completions.create(**chat)),
    "assembledChat": assembled,
    "orders": [choice.message.parsed.model_dump(mode="json") for choice in orders.choices],
    "streamedOrders": [choice.message.parsed.model_dump(mode="json") for choice in streamed_orders.choices],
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
