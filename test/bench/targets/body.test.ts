import { expect, test } from "vitest";
import { findVendorKey, withAnthropicHeaders } from "../../../src/bench/targets/api-key.ts";
import { encodeRequest, showRequest } from "../../../src/bench/targets/apis/body.ts";
import { checkRouting, checkTextTarget, checkWorkload, listApis } from "../../../src/bench/targets/routing.ts";
import { loadImage } from "../../../src/bench/workload/images.ts";
import { AGENT_MESSAGES, JSON_FORMAT, TOOLS, WEATHER } from "./apis-support.ts";
import { endpointAt, GENERATION, REQUEST } from "./scripted-server.ts";

const fields = { model: "lora", tools: TOOLS, tool_choice: "required", response_format: JSON_FORMAT, temperature: 0 };
const AGENT = { ...REQUEST, prompt: AGENT_MESSAGES, fields };

async function encode(request, api = "chat", generation = {}, more = {}) {
  const settings = { api, isNamed: true, model: "m", generation: { ...GENERATION, ...generation }, ...more };
  const { body, sent } = await encodeRequest({ ...REQUEST, ...request }, settings);
  return { body: JSON.parse([body].flat().join("")), facts: sent.facts };
}

test("a chat record is sent as written, with no ignore_eos beside tools", () => {
  expect(showRequest(AGENT)).toEqual({
    route: "/v1/chat/completions",
    body: { ...fields, messages: AGENT_MESSAGES, max_tokens: 4, stream: true, stream_options: { include_usage: true } },
  });
});

test("a chat record is respelled for Responses", () => {
  expect(showRequest(AGENT, "responses")).toEqual({
    route: "/v1/responses",
    body: {
      model: "lora",
      input: [
        { role: "system", content: "You report the weather." },
        { role: "user", content: [{ type: "input_text", text: "Where is it dry?" }] },
        { type: "function_call", call_id: "a", name: "sky", arguments: '{"town":"Oslo"}' },
        { type: "function_call", call_id: "b", name: "sky", arguments: '{"town":"Bergen"}' },
        { type: "function_call_output", call_id: "a", output: "dry" },
        { type: "function_call_output", call_id: "b", output: "wet" },
      ],
      tools: [{ type: "function", name: "sky", description: "Tells the weather", parameters: WEATHER, strict: false }],
      tool_choice: "required",
      text: { format: { type: "json_schema", name: "weather", schema: WEATHER } },
      temperature: 0,
      max_output_tokens: 4,
      stream: true,
    },
  });
});

test("a chat record is respelled for Messages", () => {
  const use = (id, town) => ({ type: "tool_use", id, name: "sky", input: { town } });
  const result = (tool_use_id, content) => ({ type: "tool_result", tool_use_id, content });
  expect(showRequest(AGENT, "messages")).toEqual({
    route: "/v1/messages",
    body: {
      model: "lora",
      system: [{ type: "text", text: "You report the weather." }],
      messages: [
        { role: "user", content: [{ type: "text", text: "Where is it dry?" }] },
        { role: "assistant", content: [use("a", "Oslo"), use("b", "Bergen")] },
        { role: "user", content: [result("a", "dry"), result("b", "wet")] },
      ],
      tools: [{ name: "sky", description: "Tells the weather", input_schema: WEATHER }],
      tool_choice: { type: "any" },
      output_config: { format: { type: "json_schema", schema: WEATHER } },
      temperature: 0,
      max_tokens: 4,
      stream: true,
    },
  });
});

test.each([
  ["responses", { seed: 1, stop: "x" }, /without seed, stop/],
  ["messages", { response_format: { type: "json_object" } }, /response_format with no schema/],
  ["completions", { tools: TOOLS }, /without tools/],
  ["chat", { n: 2 }, /without n/],
])("what %s has no place for is left out and named: %j", async (api, own, words) => {
  const { body, facts } = await encode({ fields: own }, api);
  expect(facts.changed).toMatch(words);
  for (const name of Object.keys(own)) expect(body).not.toHaveProperty(name);
});

test("a record that was written for an API keeps its spelling", async () => {
  const own = { system: "Be brief.", tools: [{ name: "sky", input_schema: WEATHER }], metadata: { user_id: "u" } };
  const { body, facts } = await encode({ api: "messages", prompt: AGENT_MESSAGES.slice(1, 2), fields: own });
  expect([body, facts.changed]).toEqual([expect.objectContaining(own), undefined]);
});

test("flags win over a record's fields, and --extra-body over both", async () => {
  const request = { fields: { model: "lora", temperature: 1, top_p: 0.1, top_k: 3, seed: 7 } };
  const flags = { temperature: 0, topP: 0.2, extraBody: { top_p: 0.3, seed: null } };
  const { body, facts } = await encode(request, "chat", flags);
  expect(body).toMatchObject({ model: "lora", temperature: 0, top_p: 0.3, top_k: 3, ignore_eos: true });
  expect([body.seed, facts.model, facts.mayStop]).toEqual([undefined, "lora", undefined]);
  const forced = await encode(request, "chat", {}, { isModelForced: true });
  expect([forced.body.model, forced.facts.model]).toEqual(["m", undefined]);
});

test.each([
  [{ response_format: { type: "json_object" } }, undefined, true],
  [{ response_format: { type: "text" } }, true, undefined],
  [{ stop: ["\n"] }, undefined, true],
  [{ stop_token_ids: [2] }, undefined, true],
  [{ structured_outputs: { regex: "a+" } }, undefined, true],
  [{ response_format: { type: "structural_tag" } }, undefined, true],
  [{ ebnf: 'root ::= "a"' }, undefined, true],
  [{ ignore_eos: false }, false, true],
  [{ ignore_eos: true, tools: TOOLS }, true, undefined],
])("with %j, ignore_eos is %s", async (own, ignoreEos, mayStop) => {
  const { body, facts } = await encode({ fields: own });
  expect([body.ignore_eos, facts.mayStop]).toEqual([ignoreEos, mayStop]);
});

test("a grammar in --extra-body turns ignore_eos off too", async () => {
  const { body, facts } = await encode({}, "chat", { extraBody: { structured_outputs: { regex: "a+" } } });
  expect([body.ignore_eos, facts.mayStop]).toEqual([undefined, true]);
});

test("images are spliced in as each API spells them, and a URL is passed on", async () => {
  const source = { kind: "synthetic", width: 32, height: 32, seed: 1 };
  const { mediaType, base64 } = await loadImage(source);
  const [dataUrl, url] = [`data:${mediaType};base64,${base64}`, "https://example.com/a.png"];
  const content = (...urls) => urls.map((each) => ({ type: "image_url", image_url: { url: each } }));
  const request = { prompt: [{ role: "user", content: content(source, url) }] };
  const chat = await encode(request);
  expect([chat.body.messages[0].content, chat.facts.images]).toEqual([content(dataUrl, url), 2]);
  expect((await encode(request, "responses")).body.input[0].content).toEqual(
    [dataUrl, url].map((image_url) => ({ type: "input_image", image_url, detail: "auto" })),
  );
  expect((await encode(request, "messages")).body.messages[0].content).toEqual([
    { type: "image", source: { type: "base64", media_type: mediaType, data: `${base64}` } },
    { type: "image", source: { type: "url", url } },
  ]);
});

test("embeddings and rerank get no field of generation", async () => {
  const prompt = { inputs: ["a", "b"], query: "q" };
  expect((await encode({ prompt }, "embeddings", { temperature: 0 })).body).toEqual({ model: "m", input: ["a", "b"] });
  expect((await encode({ prompt }, "rerank")).body).toEqual({ model: "m", query: "q", documents: ["a", "b"] });
});

const USES = { apis: [], fields: [], parts: [], models: [] };

test("records keep their routes, except that chat follows a protocol that the user named", () => {
  const written = ["chat", "completions", "embeddings"];
  expect(listApis({ protocol: "openai-chat", isNamed: false }, written)).toEqual(written);
  expect(listApis({ protocol: "anthropic" }, written)).toEqual(["messages", "embeddings"]);
  expect(() => checkRouting({ protocol: "openai-chat" }, ["embeddings"])).toThrow(/requests for \/embeddings/);
  expect(() => checkRouting({ protocol: "anthropic" }, ["responses"])).toThrow(/can't be sent as anthropic/);
});

test("a target that takes only text refuses images and other routes, and lists the fields that it drops", () => {
  const check = (uses) => checkTextTarget({ ...USES, ...uses }, "Triton");
  expect(() => check({ parts: ["text", "image_url"] })).toThrow(/image_url, which Triton can't take/);
  expect(() => check({ apis: ["rerank"] })).toThrow(/\/rerank/);
  expect(check({ fields: ["model", "tools"], models: ["a"] })).toEqual([expect.stringMatching(/records' tools/)]);
  expect(check({ fields: ["model"], models: ["a"] })).toEqual([]);
});

test("a part that an API has no spelling for is refused", () => {
  const check = (protocol, part) => () => checkWorkload({ ...USES, parts: ["text", part] }, { protocol }, {});
  expect(check("anthropic", "input_audio")).toThrow(/input_audio, which --protocol anthropic can't take/);
  expect(check("openai-completions", "image_url")).toThrow(/image_url/);
  expect([check("anthropic", "image_url")(), check("openai-chat", "input_audio")()]).toEqual([[], []]);
});

test("a record's model must be listed, unless --model replaces it", () => {
  const server = { protocol: "openai-chat", models: ["base", "a:latest"] };
  const check = (models, model) => checkWorkload({ ...USES, models }, server, { model });
  expect(check(["base", "a"])).toEqual([]);
  expect(() => check(["base", "b"])).toThrow(/name the model b, but the server lists only base, a:latest.*--model/);
  expect([check(["b"], "base"), check(["a", "b"], "base")]).toEqual([[], [expect.stringContaining("replaced")]]);
});

test("Anthropic's key goes only to its own host, as x-api-key", () => {
  const env = { ANTHROPIC_API_KEY: "k" };
  expect(findVendorKey(new URL("https://api.anthropic.com/v1"), env)?.key).toBe("k");
  for (const url of ["http://api.anthropic.com", "https://api.openai.com", "http://localhost:8000"])
    expect(findVendorKey(new URL(url), env)).toBeUndefined();
  const { headers } = withAnthropicHeaders(
    endpointAt("https://api.anthropic.com", { headers: { authorization: "Bearer k" } }),
  );
  expect(headers).toEqual({ "x-api-key": "k", "anthropic-version": "2023-06-01" });
});
