import { expect, onTestFinished, test } from "vitest";
import { HERMES_TEMPLATE, joinParts, quote, recitingEngine, summarize, TOOLS } from "../engine/chat/support.ts";
import { collect } from "../engine/scripted-engine.ts";
import { CHAT, COMPLETIONS, readEvents, scrapeMetrics, startTestServer, user } from "./support.ts";

const WEATHER = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich 😀", "days": 2}}\n</tool_call>';
const THOUGHT = "<think>\nIs it cold?\n</think>";
const REPLY = `${THOUGHT}\n\nLet me see.\n${WEATHER}\n<tool_call>{"name": "ping", "arguments": {}}</tool_call>`;
const CALLS = [
  ["get_weather", { city: "Zürich 😀", days: 2 }],
  ["ping", {}],
];
const PARSED = { reasoning: "Is it cold?", text: "Let me see.", calls: CALLS };

async function startServer(config?: object) {
  const server = await startTestServer(await recitingEngine(config));
  onTestFinished(() => server.close());
  const post = async (path, body) => (await server.post(path, body)).json();
  const render = async (body) =>
    (await post("/detokenize", { tokens: (await post("/tokenize", body)).tokens })).prompt as string;
  return { server, post, render };
}

test("the library gives reasoning, text and calls apart, whole and as deltas", async () => {
  const engine = await recitingEngine();
  const prompt = (reply) => ({ messages: user(quote(reply)) });
  const [result] = await engine.generate(prompt(REPLY), { tools: TOOLS });
  expect(summarize(result)).toEqual(PARSED);
  expect(result).toMatchObject({ finishReason: "tool_calls", reasoningTokens: await engine.countTokens(THOUGHT) });
  expect(new Set(result.toolCalls?.map(({ id }) => id)).size).toBe(2);

  const updates = await collect(engine.stream(prompt(REPLY), { tools: TOOLS, n: 2 }));
  for (const [choice, whole] of (updates.at(-1)?.result?.choices ?? expect.fail()).entries()) {
    expect(summarize(whole)).toEqual(PARSED);
    expect(whole).toMatchObject(joinParts(updates.filter((update) => update.choice === choice)));
  }

  const generate = async (reply, settings) => (await engine.generate(prompt(reply), settings))[0];
  const cut = await generate(WEATHER, { tools: TOOLS, maxTokens: (await engine.countTokens(WEATHER)) - 2 });
  expect(cut.finishReason).toBe("length");
  expect(cut.text.length > WEATHER.length - 8 && WEATHER.startsWith(cut.text)).toBe(true);
  for (const settings of [{}, { tools: TOOLS, toolChoice: "none" }]) {
    expect(await generate(WEATHER, settings)).toMatchObject({ text: WEATHER, finishReason: "stop" });
  }
  // The first stop string's start is held back just where a marker comes.
  const stopped = await generate("<think>Hm x</think>So. End", { stop: ["xy", "End"] });
  expect(summarize(stopped)).toEqual({ reasoning: "Hm x", text: "So. ", calls: [] });
  const opened = await generate("Hm.</think>So.", { chatTemplateKwargs: { enable_thinking: true } });
  expect(opened).toMatchObject({ reasoning: "Hm.", text: "So." });
  const uncloneable = await generate("", { chatTemplateKwargs: { now: () => 1 } });
  expect(uncloneable.finishReason).toBe("error");

  const continued = (content, reply) => ({ messages: [...user(quote(reply)), { role: "assistant", content }] });
  const results = await engine.generate(
    [continued("It is", " cold."), continued("<think>It is", " cold.</think>Yes.")],
    {
      continueFinalMessage: true,
    },
  );
  expect(results).toMatchObject([{ text: " cold." }, { reasoning: " cold.", text: "Yes." }]);
});

test("the server sends them in OpenAI's fields, and its stream joins to the same", async () => {
  const { server, post } = await startServer();
  const body = { messages: user(quote(REPLY)), tools: TOOLS };
  const toParts = ({ content, reasoning, reasoning_content, tool_calls }) => {
    expect(reasoning_content).toBe(reasoning);
    return { text: content ?? "", reasoning, toolCalls: tool_calls };
  };
  const { choices, usage } = await post(CHAT, body);
  expect(summarize(toParts(choices[0].message))).toEqual(PARSED);
  expect(choices[0].finish_reason).toBe("tool_calls");
  expect(usage.completion_tokens_details).toEqual({ reasoning_tokens: await server.engine.countTokens(THOUGHT) });

  const events = await readEvents(
    await server.post(CHAT, { ...body, stream: true, stream_options: { include_usage: true } }),
  );
  const streamed = events.slice(0, -2).map((event) => event.choices[0]);
  const joined = joinParts(streamed.map(({ delta }) => toParts(delta)));
  expect(summarize(joined)).toEqual(PARSED);
  expect(joined.toolCalls).toMatchObject([0, 1].map((index) => ({ index, type: "function" })));
  expect(streamed.at(-1).finish_reason).toBe("tool_calls");
  expect(events.at(-2).usage.completion_tokens_details).toEqual(usage.completion_tokens_details);
  expect(await scrapeMetrics(server.url)).toMatchObject({ "vllm:request_success_total{stop}": 2 });

  const onlyCall = await post(CHAT, { messages: user(quote(WEATHER)), tools: TOOLS });
  expect(onlyCall.choices[0].message.content).toBeNull();
});

const call = (id, values = '{"city": "Oslo"}') => ({
  id,
  type: "function",
  function: { name: "get_weather", arguments: values },
});
const HISTORY = [
  ...user("Weather?"),
  { role: "assistant", content: null, tool_calls: [call("call_1")] },
  { role: "tool", tool_call_id: "call_1", content: [{ type: "text", text: "Sleet" }] },
];

test("tools, histories and settings reach the chat template, and bad ones are refused by name", async () => {
  const { post, render } = await startServer();
  const prompt = await render({ messages: HISTORY, tools: TOOLS, reasoning_effort: "low" });
  expect(JSON.parse(/\[.*\]/.exec(prompt)?.[0] ?? "")).toEqual(TOOLS);
  expect(prompt).toContain('"arguments": {"city": "Oslo"}}</tool_call><|im_end|><|im_start|>tool\nSleet');
  expect(prompt).toMatch(/Effort: low.*<think>$/s);
  expect(await render({ messages: user("Hi"), reasoning_effort: "none" })).toMatch(/<think><\/think>$/);
  expect(await render({ messages: user("Hi"), tools: TOOLS, tool_choice: "none" })).not.toContain("get_weather");
  const unfinished = [...user("Hi"), { role: "assistant", content: "Well, " }];
  expect(await render({ messages: unfinished, continue_final_message: true })).toMatch(/assistant\nWell, $/);

  const named = (name) => ({ type: "function", function: { name } });
  const withCall = (tool_call) => ({ messages: [{ role: "assistant", tool_calls: [tool_call] }] });
  for (const [param, body, message] of [
    ["tools[0].function.name", { tools: [named("a b")] }, "tools[0].function.name must be letters"],
    ["tools[1].function.name", { tools: [named("a"), named("a")] }, "tools[1].function.name must be different"],
    ["tools[0]", { tools: [{ type: "custom" }] }, "tools[0] must be"],
    ["tools", { messages: "Hi", tools: TOOLS }, "needs the chat template"],
    ["tool_choice", { tools: TOOLS, tool_choice: named("absent") }, "not among the tools"],
    ["tool_choice", { tool_choice: "any" }, "none, auto, required"],
    ["reasoning_effort", { reasoning_effort: 3 }, "one of none"],
    ["continue_final_message", { continue_final_message: true, add_generation_prompt: true }, "cannot go with"],
    [null, withCall(call("a", `{"a":${"[".repeat(9999)}${"]".repeat(9999)}}`)), "nest"],
    ["messages[0].tool_calls[0].function.arguments", withCall(call("a", "{")), "must be a JSON object"],
    ["messages[0].tool_calls[0]", withCall(null), "must be a call"],
  ] as const) {
    const { error } = await post(CHAT, { messages: user("Hi"), ...body });
    expect(error).toMatchObject({ code: 400, param, message: expect.stringContaining(message) });
  }
  expect((await post(COMPLETIONS, { prompt: "Hi", tools: TOOLS })).error).toMatchObject({ code: 400, param: "tools" });
});

test("a template gets content parts, and the developer role, only where it reads them", async () => {
  const loop = "{% for part in m.content %}[{{ part.text }}]{% endfor %}";
  const body = `{% if m.role in ["user", "developer"] and m.content is not string %}${loop}{% else %}{{ m.content }}{% endif %}`;
  const { render } = await startServer({ chat_template: `{% for m in messages %}{{ m.role }}: ${body}|{% endfor %}` });
  const content = ["A", "B"].map((text) => ({ type: "text", text }));
  const messages = ["developer", "assistant", "user"].map((role) => ({ role, content }));
  expect(await render({ messages })).toBe("developer: [A][B]|assistant: A\nB|user: [A][B]|");
  expect(await render({ messages, continue_final_message: true })).toMatch(/user: \[A\]\[B$/);
});

test("a model with no format for calls refuses auto, and sees an earlier call as text", async () => {
  const { post, render } = await startServer({
    chat_template: "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}",
  });
  expect((await post(CHAT, { messages: user("Hi"), tools: TOOLS })).error).toMatchObject({
    param: "tool_choice",
    message: expect.stringMatching(/no known format.*--tool-call-parser/),
  });
  expect(await render({ messages: HISTORY })).toBe(
    'user: Weather?|assistant: {"name": "get_weather", "arguments": {"city":"Oslo"}}|user: Tool result: Sleet|',
  );
  const { choices, usage } = await post(CHAT, { messages: user(quote("A <b>.")) });
  expect([choices[0].message.content, usage.completion_tokens_details]).toEqual(["A <b>.", undefined]);
});

test("a checkpoint's response template overrides the family of its chat template", async () => {
  const fields = { reasoning_content: { open: "((", close: "))" }, content: {} };
  const response_template = { start_anchor: "<|im_start|>assistant\n", fields };
  const engine = await recitingEngine({ chat_template: HERMES_TEMPLATE, response_template });
  expect(await engine.generate({ messages: user(quote("((Hm.)) So.")) })).toMatchObject([
    { reasoning: "Hm.", text: "So." },
  ]);
});
