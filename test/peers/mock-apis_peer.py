"""Reads the mock's streams with the official SDKs, whose helpers check the order and the shape of the events."""

import json
import sys

import anthropic
import openai

url, schema = sys.argv[1], json.loads(sys.argv[2])
messages = [{"role": "user", "content": "Is it dry?"}]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
seen = {}

tools = [{"type": "function", "function": {"name": "sky", "parameters": schema}}]
with client.chat.completions.stream(model="mock", messages=messages, tools=tools, stream_options={"include_usage": True}) as stream:
    reply = stream.get_final_completion()
call = reply.choices[0].message.tool_calls[0].function
seen["chat"] = [call.name, json.loads(call.arguments), reply.usage.completion_tokens]

tools = [{"type": "function", "name": "sky", "parameters": schema, "strict": False}]
with client.responses.stream(model="mock", input=messages, tools=tools) as stream:
    reply = stream.get_final_response()
seen["responses"] = [reply.output[-1].name, json.loads(reply.output[-1].arguments), reply.usage.output_tokens]
text = {"format": {"type": "json_schema", "name": "weather", "schema": schema}}
with client.responses.stream(model="mock", input=messages, text=text) as stream:
    seen["json"] = json.loads("".join(event.delta for event in stream if event.type == "response.output_text.delta"))

claude = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)
with claude.messages.stream(model="mock", messages=messages, max_tokens=50, tools=[{"name": "sky", "input_schema": schema}]) as stream:
    reply = stream.get_final_message()
seen["messages"] = [reply.content[-1].name, reply.content[-1].input, reply.usage.output_tokens]
seen["thinking"] = reply.content[0].thinking

seen["embeddings"] = [len(each.embedding) for each in client.embeddings.create(model="mock", input=["a", "b"]).data]
print(json.dumps(seen))
