// Conversations that take chat templates through their branches: system turns, reasoning, tools and content parts.

export const SPECIAL_TOKENS = { bos_token: "<s>", eos_token: "</s>", pad_token: "<pad>", unk_token: "<unk>" };
/** Local time. */
export const NOW = "2026-03-05T07:08:09";

const system = (content: unknown) => ({ role: "system", content });
const user = (content: unknown) => ({ role: "user", content });
const assistant = (content: unknown, more = {}) => ({ role: "assistant", content, ...more });
const text = (text: string) => ({ type: "text", text });

const WEATHER = {
  name: "get_weather",
  description: `Gets a city's "weather" <now> & in °C.\nTwo lines. `,
  parameters: {
    type: "object",
    properties: {
      city: { type: "string", description: "The city, such as 北京" },
      unit: { type: "string", enum: ["celsius", "fahrenheit"], default: "celsius", description: "It's optional" },
      days: { type: "integer", minimum: 1, maximum: 7, default: 1, description: "How far ahead" },
      hourly: { type: "boolean", default: false, description: "By the hour" },
      fields: { type: "array", items: { type: "string" }, description: "What to give" },
    },
    required: ["city"],
  },
};
const SEARCH = {
  name: "search",
  description: "Searches.",
  strict: true,
  parameters: {
    type: "object",
    properties: {
      query: { type: ["string", "null"], description: "Words", default: null },
      Zone: { anyOf: [{ type: "string" }, { type: "number" }], nullable: true },
      mode: {
        oneOf: [
          { type: "string", enum: ["a"] },
          { type: "integer", description: "A code" },
        ],
      },
      threshold: { type: "number", default: 0.00001, enum: [0.5, 2, 0.00001] },
      filter: {
        type: "object",
        properties: { tags: { type: "array", items: { type: "object", properties: { id: { type: "integer" } } } } },
        required: [],
        additionalProperties: false,
      },
    },
    required: ["query", "filter"],
    additionalProperties: false,
  },
};
const PING = { name: "ping", description: "", parameters: { type: "object", properties: {} } };
const wrap = (definition: object) => ({ type: "function", function: definition });
const ONE_TOOL = { tools: [wrap(WEATHER)] };
const ALL_TOOLS = { tools: [WEATHER, SEARCH, PING].map(wrap) };

const call = (id: string, name: string, values: unknown) => ({ id, ...wrap({ name, arguments: values }) });
const result = (id: string, name: string, content: unknown) => ({ role: "tool", tool_call_id: id, name, content });
const WEATHER_CALL = call("call00001", "get_weather", { city: "Zürich", days: 2 });
const ODD_VALUES = {
  query: `it's "x"\n\ty\\ 😀\u00a0\u200b`,
  filter: { tags: [{ id: 1 }, "it's"], on: true, off: null, empty: {} },
  threshold: 0.00001,
  Zone: -1.5,
  list: ["a", 1, false, null, []],
  flag: true,
  nothing: null,
};

const HISTORY = [user("Hi"), assistant("Hello."), user("And now?")];
const REASONED = [
  user("Why?"),
  assistant("\n\n  Because.", { reasoning_content: "\n  Let me think.\n" }),
  user("Sure?"),
  assistant("Yes.", { reasoning_content: "Check." }),
];
const ASKED = [system("Use tools."), user("Weather?")];
const ANSWERED = result("call00001", "get_weather", '{"temp": 21}');

export const CONVERSATIONS: Record<string, { messages: object[]; kwargs?: Record<string, unknown> }> = {
  "one turn": { messages: [user("Hello")] },
  "a system turn": { messages: [system("Be brief."), ...HISTORY] },
  "an empty system turn": { messages: [system(""), user("")] },
  "two system turns": {
    messages: [system("One."), system("Two."), ...HISTORY.slice(0, 2), system("Late."), user("?")],
  },
  "a developer turn": { messages: [{ role: "developer", content: "Be brief." }, user("Hi")] },
  names: { messages: [{ ...user("Hi"), name: "ada" }, assistant("Hello.", { name: "bot" }), user("Bye")] },
  "whitespace that Python and JavaScript strip differently": {
    messages: [
      system("\ufeff Be brief.\u0085"),
      user("\n  x\u001c\r\n"),
      assistant("\n\n    indented \ufeff"),
      user("\u3000😀 $& \t"),
    ],
  },
  "no generation prompt": { messages: HISTORY.slice(0, 2), kwargs: { add_generation_prompt: false } },
  reasoning: { messages: [...REASONED, user("Thanks")] },
  "reasoning in the last turn": { messages: REASONED, kwargs: { add_generation_prompt: false } },
  "reasoning under another name": { messages: [user("Why?"), assistant("So.", { reasoning: "Hm." }), user("Ok")] },
  "reasoning in tags": {
    messages: [
      user("Why?"),
      assistant("<think>\n  Hm.\n</think>\n\n  So."),
      user("Ok"),
      assistant("<think>a</think> b"),
    ],
  },
  "thinking on": {
    messages: [...REASONED, user("More")],
    kwargs: {
      enable_thinking: true,
      thinking: true,
      reasoning_effort: "high",
      thinking_budget: 1024,
      preserve_thinking: true,
    },
  },
  "thinking off": {
    messages: [system("Be brief. /no_think"), ...HISTORY],
    kwargs: { enable_thinking: false, thinking: false, reasoning_effort: "low", thinking_budget: 0 },
  },
  "text parts": {
    messages: [
      system([text("Be brief. ")]),
      user([text(" A"), text("B\n")]),
      assistant([text("C")]),
      user([text("D")]),
    ],
  },
  "image parts": {
    messages: [
      user([{ type: "image" }, text("What is it?")]),
      assistant("A cat."),
      user([text("This?"), { type: "image_url", image_url: { url: "a.png" } }]),
    ],
  },
  "thinking parts": {
    messages: [user("Why?"), assistant([{ type: "thinking", thinking: "Hm." }, text("So.")]), user("Ok")],
  },
  documents: { messages: [user("Who?")], kwargs: { documents: [{ doc_id: 1, title: "A", text: "It's B." }] } },
  "an empty list of tools": { messages: ASKED, kwargs: { tools: [] } },
  "a tool": { messages: [user("Weather?")], kwargs: ONE_TOOL },
  "bare tools": { messages: ASKED, kwargs: { tools: [WEATHER] } },
  "tools with nested schemas": { messages: ASKED, kwargs: ALL_TOOLS },
  "a tool call": { messages: [...ASKED, assistant("", { tool_calls: [WEATHER_CALL] }), ANSWERED], kwargs: ONE_TOOL },
  "a tool call with null content": {
    messages: [
      ...ASKED,
      assistant(null, { tool_calls: [WEATHER_CALL] }),
      ANSWERED,
      assistant("21.", { tool_calls: null }),
      user("Ok"),
    ],
    kwargs: ONE_TOOL,
  },
  "a tool call with reasoning": {
    messages: [...ASKED, assistant("", { reasoning_content: "Look it up.", tool_calls: [WEATHER_CALL] }), ANSWERED],
    kwargs: { ...ONE_TOOL, enable_thinking: true },
  },
  "arguments as a string": {
    messages: [
      ...ASKED,
      assistant("", { tool_calls: [call("call00001", "get_weather", '{"city": "Rome"}')] }),
      ANSWERED,
    ],
    kwargs: ONE_TOOL,
  },
  "arguments of every type": {
    messages: [
      ...ASKED,
      assistant("", { tool_calls: [call("call00002", "search", ODD_VALUES)] }),
      result("call00002", "search", "None"),
    ],
    kwargs: ONE_TOOL,
  },
  "parallel tool calls": {
    messages: [
      ...ASKED,
      assistant("Checking.", { tool_calls: [WEATHER_CALL, call("call00003", "ping", {})] }),
      ANSWERED,
      result("call00003", "ping", "pong"),
      assistant("Done."),
      user("Thanks"),
    ],
    kwargs: ALL_TOOLS,
  },
  "a tool's result in parts": {
    messages: [
      ...ASKED,
      assistant("", { tool_calls: [WEATHER_CALL] }),
      result("call00001", "get_weather", [text("21")]),
    ],
    kwargs: ONE_TOOL,
  },
  "a tool's result as an object": {
    messages: [
      ...ASKED,
      assistant("", { tool_calls: [WEATHER_CALL] }),
      result("call00001", "get_weather", { temp: 21.5, ok: true }),
    ],
    kwargs: ONE_TOOL,
  },
};
