"""Runs tool-call loops against a server, and prints what happened as JSON: `agents_peer.py URL JOB`.

JOB is JSON: the user's `question`, the `forecast` that the tool gives, and each turn's `toolChoices`. The Agents SDK
leaves the choice to the model, so it runs only if both are `auto`.
"""

import asyncio
import json
import sys
from typing import Literal

import agents
import openai
from pydantic import BaseModel

URL, JOB = f"{sys.argv[1]}/v1", json.loads(sys.argv[2])
SAMPLING = {"temperature": 0, "max_tokens": 400}
# Traces would be sent to OpenAI.
agents.set_tracing_disabled(True)


class GetWeather(BaseModel):
    """Gives the weather in a city."""

    city: Literal["Oslo", "Lima"]


class Report(BaseModel):
    umbrella: bool


def run_sdk_loop():
    client = openai.OpenAI(base_url=URL, api_key="none", max_retries=0)
    [model] = [each.id for each in client.models.list()]
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather")]
    messages = [{"role": "user", "content": JOB["question"]}]
    cities = []
    for tool_choice in JOB["toolChoices"]:
        request = dict(SAMPLING, model=model, messages=messages, tools=tools, tool_choice=tool_choice)
        with client.chat.completions.stream(**request, response_format=Report) as stream:
            message = stream.get_final_completion().choices[0].message
        messages.append(message)
        for call in message.tool_calls or []:
            cities.append(call.function.parsed_arguments.city)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": JOB["forecast"]})
    return model, {"cities": cities, "report": message.parsed.model_dump()}


async def run_agent(model, streamed):
    cities = []

    @agents.function_tool
    def get_weather(city: Literal["Oslo", "Lima"]) -> str:
        """Gives the weather in a city."""
        cities.append(city)
        return JOB["forecast"]

    client = openai.AsyncOpenAI(base_url=URL, api_key="none", max_retries=0)
    agent = agents.Agent(
        name="Forecaster",
        model=agents.OpenAIChatCompletionsModel(model, client),
        model_settings=agents.ModelSettings(**SAMPLING),
        tools=[get_weather],
        output_type=Report,
    )
    if streamed:
        result = agents.Runner.run_streamed(agent, JOB["question"])
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, JOB["question"])
    thoughts = [item for item in result.new_items if isinstance(item, agents.ReasoningItem)]
    return {"cities": cities, "report": result.final_output.model_dump(), "thoughts": len(thoughts)}


model, sdk = run_sdk_loop()
runs = [asyncio.run(run_agent(model, streamed)) for streamed in (False, True) if set(JOB["toolChoices"]) == {"auto"}]
json.dump({"sdk": sdk, "agents": runs}, sys.stdout)
