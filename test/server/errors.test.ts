import { gzipSync } from "node:zlib";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { parseJsonBody } from "../../src/server/http/body.ts";
import { LIMITS } from "../../src/server/limits.ts";
import { CHAT, COMPLETIONS, type TinyServer, tinyServer, user } from "./support.ts";

let server: TinyServer;
beforeAll(async () => {
  server = await tinyServer({}, { sessionLen: 128 });
});
afterAll(() => server.close());

async function expectApiError(response: Response, code: number, param: string | null, message: RegExp) {
  expect({ status: response.status, body: await response.json() }).toEqual({
    status: code,
    body: { error: { code, param, type: expect.any(String), message: expect.stringMatching(message) } },
  });
  expect(await server.engine.stats()).toMatchObject({ steps: 0 });
}

const MANY = Array(LIMITS.sequences).fill("a");
const image = { type: "image_url", image_url: { url: "data:," } };

describe.each([false, true])("with stream %s, a bad request gets its HTTP status", (stream) => {
  test.each<[string, object, RegExp]>([
    ["temperature", { temperature: -1 }, /^temperature must be a number of at least 0, not -1/],
    ["temperature", { temperature: "1" }, /^temperature must be a number, not '1'/],
    ["top_p", { top_p: 1.5 }, /^top_p must be/],
    ["max_tokens", { max_tokens: 0 }, /^max_tokens must be a whole number of at least 1/],
    ["max_completion_tokens", { max_completion_tokens: 1.5 }, /^max_completion_tokens must be/],
    ["min_tokens", { min_tokens: 9, max_tokens: 3 }, /min_tokens \(9\) is above max_tokens \(3\)/],
    ["seed", { seed: 0.5 }, /whole number/],
    ["n", { n: 0 }, /from 1 to 128/],
    ["n", { n: 129 }, /from 1 to 128/],
    ["stop", { stop: Array(65).fill("x") }, /limit is 64/],
    ["stop", { stop: "x".repeat(1025) }, /limit of 1024/],
    ["stop", { stop: [1] }, /array of strings/],
    ["stop_token_ids", { stop_token_ids: [500] }, /outside the vocabulary/],
    ["stop_token_ids", { stop_token_ids: Array(257).fill(1) }, /limit is 256/],
    ["logit_bias", { logit_bias: { "-1": 1 } }, /outside the vocabulary/],
    ["logit_bias", { logit_bias: { word: 1 } }, /object from token ids/],
    ["stream_options.include_usage", { stream_options: { include_usage: 1 } }, /true or false/],
    ["tools", { tools: 1 }, /^tools/],
    ["tool_choice", { tool_choice: "required" }, /^tool_choice/],
    ["allowed_token_ids", { allowed_token_ids: [1] }, /not supported/],
    ["allowed_token_ids", { kwargs: { allowed_token_ids: [1] } }, /not supported/],
    ["moderation", { moderation: { model: "any" } }, /moderates nothing/],
    ["return_prompt_text", { return_prompt_text: true }, /return_token_ids/],
    ["best_of", { best_of: 3 }, /not supported/],
    ["skip_special_tokens", { skip_special_tokens: false }, /not supported/],
    ["do_sample", { do_sample: false }, /greedy at temperature 0/],
    ["max_length", { max_length: 5 }, /calls it max_tokens/],
    ["num_beams", { num_beams: 4 }, /use_beam_search/],
    ["eos_token_id", { eos_token_id: 4 }, /calls it stop_token_ids/],
    ["maxTokens", { maxTokens: 5 }, /^maxTokens is not supported: this server calls it max_tokens/],
    ["enableThinking", { enableThinking: false }, /calls it enable_thinking/],
    ["responseFormat", { responseFormat: { type: "json_object" } }, /calls it response_format/],
    ["beamWidth", { beamWidth: 4 }, /use_beam_search/],
    ["stop", { stop: ["maxTokens", "it's topK (--k)", 1] }, /not \[ 'maxTokens', "it's topK \(--k\)", 1 \]/],
    ["max_new_tokens", { max_new_tokens: 5 }, /calls it max_tokens/],
  ])("%s on both routes (%#)", async (param, fields, message) => {
    await expectApiError(await server.post(CHAT, { messages: user("Hi"), stream, ...fields }), 400, param, message);
    await expectApiError(await server.post(COMPLETIONS, { prompt: "Hi", stream, ...fields }), 400, param, message);
  });

  test.each<[string, string | null, object, RegExp]>([
    [COMPLETIONS, "prompt", {}, /^prompt must be a string.*and is missing/],
    [COMPLETIONS, null, { prompt: "" }, /empty/],
    [COMPLETIONS, null, { prompt: [] }, /no prompt/],
    [COMPLETIONS, "prompt", { prompt: [1, 500] }, /^prompt has the token id 500/],
    [COMPLETIONS, "prompt", { prompt: [[1], [2 ** 32 + 1]] }, /^Prompt 2: prompt has the token id/],
    [COMPLETIONS, "prompt[1]", { prompt: ["a", {}] }, /string or an array of token ids/],
    [
      COMPLETIONS,
      null,
      { prompt: Array(128).fill(1) },
      /128 tokens .* context length of 128.*the server's --session-len/,
    ],
    [COMPLETIONS, "prompt", { prompt: Array(129).fill(-1) }, /^prompt has 129 tokens.*the server's --session-len/],
    [COMPLETIONS, null, { prompt: "word ".repeat(100_000) }, /500000 characters cannot fit/],
    [COMPLETIONS, null, { prompt: "你".repeat(200) }, /more tokens than the context length of 128.*--session-len/],
    [CHAT, null, { messages: user("你".repeat(200)) }, /more tokens than the context length of 128.*--session-len/],
    [COMPLETIONS, null, { prompt: Array(9).fill("a"), n: 128 }, /1152 sequences, and the limit is 1024/],
    [COMPLETIONS, "logprobs", { prompt: "a", logprobs: 21 }, /from 0 to 20/],
    [COMPLETIONS, "logprobs", { prompt: Array(8).fill("a"), n: 128, logprobs: 20, max_tokens: 99 }, /limit is 1000000/],
    [COMPLETIONS, "bad_words", { prompt: MANY, bad_words: Array(5).fill("a".repeat(1000)) }, /5120000 .* all prompts/],
    [COMPLETIONS, "logit_bias", { prompt: MANY, logit_bias: { ...Array(5000).fill(1) } }, /5120000 .* all prompts/],
    [
      COMPLETIONS,
      "prompt_logprobs",
      { prompt: "a", echo: true, logprobs: 0, prompt_logprobs: 1 },
      /must equal logprobs/,
    ],
    [COMPLETIONS, "prompt_logprobs", { prompt: "a", prompt_logprobs: 1, stream: true }, /cannot be streamed/],
    [
      COMPLETIONS,
      "logprobs",
      { prompt: Array(4).fill(Array(120).fill(1)), echo: true, logprobs: 20, max_tokens: 0, n: 128 },
      /limit of \d+ values/,
    ],
    [COMPLETIONS, "bad_words", { prompt: "a", bad_words: ["a", 1] }, /an array of strings/],
    [COMPLETIONS, "suffix", { prompt: "a", suffix: "b" }, /not supported/],
    [CHAT, "messages", { messages: [] }, /empty/],
    [CHAT, "messages", { messages: Array(10_001).fill(null) }, /limit is 10000/],
    [CHAT, "messages[0]", { messages: [null] }, /must be an object/],
    [CHAT, "messages[0].content", { messages: [{ role: "user" }] }, /is missing/],
    [
      CHAT,
      "messages[0].content[0]",
      { messages: [{ role: "user", content: [image] }] },
      /is an image, and this model takes only text/,
    ],
    [CHAT, "messages[0].role", { messages: [{ role: "function", content: "4" }] }, /calls that role tool/],
    [CHAT, null, { messages: [{ role: "narrator", content: "Hi" }] }, /Unknown role: narrator/],
    [CHAT, "top_logprobs", { messages: user("Hi"), top_logprobs: 2 }, /needs logprobs/],
    [CHAT, "top_logprobs", { messages: user("Hi"), logprobs: true, top_logprobs: 21 }, /from 0 to 20/],
    ["/tokenize", "prompt", { prompt: "a".repeat(LIMITS.tokenizedText + 1) }, /limit is 1000000/],
    ["/v1/encode", "input[1]", { input: ["a", 1] }, /must be a string/],
    ["/detokenize", "tokens", { tokens: Array(200_001).fill(1) }, /limit is 200000/],
    ["/detokenize", "tokens", { tokens: [-1] }, /^tokens has the token id -1/],
  ])("%s: %s (%#)", async (path, param, body, message) => {
    await expectApiError(await server.post(path, { stream, ...body }), 400, param, message);
  });
});

test("a cache salt has a limit, since it is hashed for each prompt", async () => {
  await expectApiError(
    await server.post(CHAT, { messages: user("Hi"), cache_salt: "s".repeat(1025) }),
    400,
    "cache_salt",
    /1,?024/,
  );
});

test("an unknown model or route is a 404 that says what there is", async () => {
  await expectApiError(await server.post(CHAT, { model: "gpt-4", messages: user("Hi") }), 404, "model", /has "tiny"/);
  await expectApiError(await server.post("/v1/embeddings?key=1", {}), 404, null, /no route POST \/v1\/embeddings\. /);
  await expectApiError(await server.post("/chat/completions", {}), 404, null, /base URL ends in \/v1/);
  await expectApiError(await fetch(server.url + CHAT), 404, null, /no route GET .* Post to \/v1\/chat/);
});

test("a body that is not a JSON object is refused, whatever its content type", async () => {
  const send = (body: string, type: string) => server.post(CHAT, null, { body, headers: { "content-type": type } });
  await expectApiError(await send("{", "application/json"), 400, null, /^The body is not JSON/);
  await expectApiError(
    await send("[]", "application/x-www-form-urlencoded"),
    400,
    null,
    /must be a JSON object, not \[\]/,
  );
  await expectApiError(await send("{", "json"), 400, null, /^The body is not JSON/);
  await expectApiError(await send("", "application/json"), 400, null, /is missing/);
  await expectApiError(await fetch(`${server.url}/v1/models/%zz`), 400, null, /not a valid url/);
});

test("a body may be gzipped or start with a byte order mark, and one that is not UTF-8 is refused", async () => {
  const json = '{"prompt": "café"}';
  const send = (body: BodyInit, headers = {}) => server.post("/tokenize", null, { body, headers });
  const plain = await (await send(json)).json();
  expect(plain.count).toBeGreaterThan(0);
  expect(await (await send(`\ufeff${json}\r\n`)).json()).toEqual(plain);
  expect(await (await send(gzipSync(json), { "content-encoding": "GZip" })).json()).toEqual(plain);
  await expectApiError(await send(Buffer.from(json, "latin1")), 400, null, /not UTF-8/);
  await expectApiError(await send(Buffer.from(`\ufeff${json}`, "utf16le")), 400, null, /not UTF-8/);
});

test("a body of 32 MiB is read, and a larger one is refused", async () => {
  const body = (bytes: number) => ({ body: "{}".padEnd(bytes) });
  await expectApiError(await server.post(CHAT, null, body(LIMITS.bodyBytes)), 400, "messages", /is missing/);
  await expectApiError(await server.post(CHAT, null, body(LIMITS.bodyBytes + 1)), 413, null, /limit of 32 MiB/);
});

const repeat = (item: string, count: number) => Array(count).fill(item).join();
const fields = (count: number) => Array.from({ length: count }, (_, index) => `"${index}":1`).join();

test.each([
  ["arrays", LIMITS.bodyObjects, (count) => `[${repeat("[]", count - 1)}`],
  ["strings", LIMITS.bodyObjects, (count) => `[${repeat('""', count - 1)}`],
  ["token ids", LIMITS.bodyValues, (count) => `{"prompt":[${repeat("7", count)}`],
  ["fields", LIMITS.objectFields, (count) => `{"kwargs":{${fields(count)}`],
  ["logit biases", LIMITS.logitBiases, (count) => `{"logit_bias":{${fields(count)}`],
])("a body of too many %s is refused unparsed", async (_, limit, unfinishedJson) => {
  const send = (count: number) => server.post(COMPLETIONS, null, { body: unfinishedJson(count) });
  await expectApiError(await send(limit), 400, null, /not JSON/);
  await expectApiError(await send(limit + 1), 413, null, new RegExp(`more than ${limit} `));
});

test("what is inside strings counts toward no limit, and characters survive the cuts between pieces", async () => {
  const model = `${'你\\"[{:,'.repeat(LIMITS.bodyObjects)}\\`;
  await expectApiError(await server.post(COMPLETIONS, { model, prompt: "a" }), 404, "model", /not served/);
  expect(await parseJsonBody(Buffer.from(JSON.stringify([model, model])))).toEqual([model, model]);
});

test("a body may nest 64 deep, and no deeper", async () => {
  const send = (depth: number) => server.post(CHAT, null, { body: "[".repeat(depth) + "]".repeat(depth) });
  await expectApiError(await send(64), 400, null, /must be a JSON object/);
  await expectApiError(await send(65), 400, null, /nest more than 64 deep/);
});
