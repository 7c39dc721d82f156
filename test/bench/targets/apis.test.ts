import fc from "fast-check";
import { describe, expect, test, vi } from "vitest";
import { CODECS } from "../../../src/bench/targets/apis/body.ts";
import { skipVectors } from "../../../src/bench/targets/apis/embeddings.ts";
import { findAndCheck } from "../../../src/bench/targets/check.ts";
import { Exchange } from "../../../src/bench/targets/exchange.ts";
import { ResponseReader } from "../../../src/bench/targets/http/response.ts";
import { checkOutput } from "../../../src/bench/targets/schema-check.ts";
import { drawJpeg } from "../../../src/bench/workload/synthetic-jpeg.ts";
import { mockServer } from "../../mock/support.ts";
import { cutAt } from "../support.ts";
import { runVerified } from "../verify/run-support.ts";
import { CHAT_PROTOCOLS, JSON_FORMAT, TOOLS, WEATHER } from "./apis-support.ts";
import { reach } from "./remote-support.ts";
import {
  chatWith,
  endpointAt,
  event,
  GENERATION,
  GOOD_STREAM,
  oneRequest,
  REQUEST,
  scriptedServer,
} from "./scripted-server.ts";

async function mockAs(protocol, settings = {}, search = {}) {
  const mock = await mockServer({ ttftMs: 0, gapMs: 0, ...settings });
  return { mock, ...(await reach(mock.url, { protocol, ...search })) };
}

const WITH_TOOLS = { outputTokens: 50, fields: { tools: TOOLS } };
const ARGUMENTS = '{"town":"Oslo","days":1}';

describe.each(CHAT_PROTOCOLS)("%s", (protocol) => {
  test.each([true, false])("counts reasoning, answer and cached tokens (stream: %s)", async (stream) => {
    const { send } = await mockAs(protocol, { reasoning: 3, prefixCache: true }, { generation: { stream } });
    const request = { prompt: "word ".repeat(20), outputTokens: 5 };
    await send(request);
    const reply = await send(request);
    expect(reply).toMatchObject({
      outcome: "completed",
      finishReason: "length",
      text: "the the",
      requestId: expect.stringMatching(/^mock-/),
    });
    expect(reply).toMatchObject({ inputTokens: 20, cachedTokens: 16, outputTokens: 5, reasoningTokens: 3 });
    expect([reply.chunksMs.length, reply.unexplainedTokens]).toEqual([stream ? 5 : 1, undefined]);
    expect(reply.firstAnswerMs).toBe(reply.chunksMs[3]);
  });

  test.each([true, false])("reads tool calls and JSON answers (stream: %s)", async (stream) => {
    const { send } = await mockAs(protocol, {}, { generation: { stream } });
    const call = await send(WITH_TOOLS);
    expect(call).toMatchObject({ outcome: "completed", finishReason: "tool_calls", mayStop: true, outputTokens: 6 });
    expect(call.message.tool_calls).toMatchObject([{ function: { name: "sky", arguments: ARGUMENTS } }]);
    expect([call.firstToolCallMs, call.unexplainedTokens]).toEqual([call.chunksMs.at(-1), undefined]);
    expect(await checkOutput(call.unchecked)).toEqual({ toolCalls: { matched: 1, mismatched: 0 } });
    const answer = await send({ outputTokens: 50, fields: { response_format: JSON_FORMAT } });
    expect(answer).toMatchObject({ finishReason: "stop", text: ARGUMENTS });
    expect(await checkOutput(answer.unchecked)).toEqual({ jsonAnswers: { matched: 1, mismatched: 0 } });
  });

  test("tells a wrong tool call from one that the limit cut", async () => {
    const { send } = await mockAs(protocol, { fault: "bad-output" });
    const [wrong, cut] = [await send(WITH_TOOLS), await send({ ...WITH_TOOLS, outputTokens: 2 })];
    const problem = "must be string (#/properties/town/type)";
    expect((await checkOutput(wrong.unchecked)).toolCalls).toEqual({ matched: 0, mismatched: 1, problem });
    expect((await checkOutput(cut.unchecked)).toolCalls).toEqual({ matched: 0, mismatched: 0, cutOff: 1 });
    expect(cut.firstToolCallMs).toBeUndefined();
  });

  test.each([
    ["error-event", "server"],
    ["no-finish", "lost-final"],
    ["empty-body", "empty"],
    ["stay-open", undefined],
  ])("the fault %s gives the cause %s", async (fault, cause) => {
    const { send } = await mockAs(protocol, { fault });
    expect((await send()).error?.cause).toBe(cause);
  });

  test("a client that cancels hangs up", async () => {
    const { send, mock } = await mockAs(protocol, { gapMs: 1 });
    const reply = await send({ outputTokens: 100_000, cancelAfterChunks: 3 });
    expect(reply).toMatchObject({ outcome: "cancelled", text: " the the the", outputTokens: 3 });
    await vi.waitUntil(() => mock.stats().running === 0, { interval: 5, timeout: 10_000 });
  });
});

test.each([
  ["/v1/responses", "openai-responses"],
  ["/v1/messages/", "anthropic"],
])("the route %s names the protocol, and the key reaches it", async (route, protocol) => {
  const { url } = await mockServer({ ttftMs: 0, gapMs: 0, apiKey: "k" });
  const { server, send } = await reach(url + route, { endpoint: { headers: { authorization: "Bearer k" } } });
  expect([server.protocol, server.model, (await send()).outcome]).toEqual([protocol, "mock", "completed"]);
});

test("each record of a mixed file goes to its own route", async () => {
  const paths = [];
  const onRequest = ({ path }) => paths.push(path);
  const { send } = await mockAs(undefined, { onRequest }, { datasetApis: ["chat", "completions", "embeddings"] });
  const replies = [
    await send({ api: "chat" }),
    await send({ api: "completions" }),
    await send({ api: "embeddings", prompt: { inputs: ["a"] }, outputTokens: 0 }),
  ];
  expect(replies.map(({ outcome }) => outcome)).toEqual(Array(3).fill("completed"));
  expect(paths.slice(-3)).toEqual(["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]);
});

test("a body with large images arrives whole, with its length, on a new connection and a used one", async () => {
  const { url, requests } = await scriptedServer((response) => response.end(GOOD_STREAM));
  const { send } = await reach(`${url}/v1/chat/completions`, { protocol: "openai-chat" });
  for (const width of [900, 600]) {
    const sources = [1, 2].map((seed) => ({ kind: "synthetic", width, height: 600, seed }));
    const content = sources.map((url) => ({ type: "image_url", image_url: { url } }));
    expect((await send({ prompt: [{ role: "user", content }] })).outcome).toBe("completed");
    const { body, headers } = requests.at(-1);
    const drawn = sources.map(({ seed }) => `data:image/jpeg;base64,${drawJpeg(width, 600, seed).toString("base64")}`);
    expect(body.messages[0].content.map(({ image_url }) => drawn.indexOf(image_url.url))).toEqual([0, 1]);
    expect(headers["content-length"]).toBe(`${JSON.stringify(body).length}`);
  }
});

test("a strict server's refusal of ignore_eos is found though the first record has tools", async () => {
  const { url } = await scriptedServer((response, { body }) =>
    body?.ignore_eos ? response.writeHead(400).end("Unknown parameter: ignore_eos") : response.end(GOOD_STREAM),
  );
  const workload = { ...(await oneRequest()), warmUpAt: () => ({ ...REQUEST, ...WITH_TOOLS }) };
  const search = { endpoint: endpointAt(`${url}/v1/chat/completions`), generation: GENERATION };
  const { remote } = await findAndCheck(search, 60_000, async () => workload);
  expect(remote.generation.extraBody).toEqual({ ignore_eos: null });
});

test("a run's records say that the server refused ignore_eos", async () => {
  const { url } = await scriptedServer((response, { body }) =>
    body?.ignore_eos ? response.writeHead(400).end("Unknown parameter: ignore_eos") : response.end(GOOD_STREAM),
  );
  const { records } = await runVerified({ url: `${url}/v1/chat/completions`, numPrompts: 1, concurrency: 1 });
  expect(records).toMatchObject([{ outcome: "completed", run: { droppedIgnoreEos: true, expectsShortOutput: false } }]);
});

test.each([
  ["embeddings", {}, 3],
  ["embeddings", { encoding_format: "base64" }, 3],
  ["rerank", { top_n: 1 }, 5],
])("%s with %j has inputs and no output, and fails with too few results", async (api, fields, inputTokens) => {
  const { send } = await mockAs("openai-chat", { fault: "short", faultAfter: 2 });
  const request = { api, fields, prompt: { inputs: ["a b", "c"], query: "q" }, outputTokens: 0 };
  expect(await send(request)).toMatchObject({
    outcome: "completed",
    inputs: 2,
    inputTokens,
    outputTokens: 0,
    chunksMs: [],
  });
  expect((await send(request)).error).toMatchObject({
    cause: "malformed",
    message: expect.stringMatching(/results?, where/),
  });
});

test("vectors are skipped however the body is cut, and nothing else is", () => {
  const vector = fc.constantFrom([], [-1e-7, 2], Array(60).fill(0.125), "AAAA/+==", "", null);
  const model = fc.constantFrom("m", '{"embedding":[1,', "embedding");
  fc.assert(
    fc.property(
      fc.array(vector),
      model,
      fc.constantFrom(0, 2),
      fc.array(fc.nat(600)),
      (vectors, name, indent, cuts) => {
        const bodyOf = (all) => ({ model: name, data: all.map((embedding) => ({ object: "embedding", embedding })) });
        const filter = skipVectors();
        const kept = cutAt(Buffer.from(JSON.stringify(bodyOf(vectors), null, indent)), cuts).map((piece) =>
          filter(`${piece}`, false),
        );
        const skipped = vectors.map((each) => (!each?.length ? each : Array.isArray(each) ? [0] : "0"));
        expect(JSON.parse(kept.join("") + filter("", true))).toEqual(bodyOf(skipped));
      },
    ),
    { seed: 1, numRuns: 300 },
  );
});

test.each([
  [{ "retry-after": "2" }, 2000],
  [{ "retry-after": "1", "retry-after-ms": "250" }, 250],
  [{ "retry-after": "Wed, 01 Jan 2025 00:00:07 GMT", date: "Wed, 01 Jan 2025 00:00:00 GMT" }, 7000],
  [{ "retry-after": "-1" }, undefined],
])("%j asks for a wait of %s ms", async (headers, retryAfterMs) => {
  const { url } = await scriptedServer((response) =>
    response.writeHead(429, { ...headers, "x-request-id": "r" }).end(),
  );
  const { error, requestId } = await (await chatWith(url))();
  expect([error.cause, error.retryAfterMs, requestId]).toEqual(["http-429", retryAfterMs, "r"]);
});

/** The reply to events that arrive at the given times. */
function replay(api, timedEvents) {
  const context = { keepText: true, streamed: true, inputSource: "workload", onChunk() {}, suspendedMs: () => 0 };
  const exchange = new Exchange({ ...REQUEST, outputTokens: 500 }, context);
  const reader = new ResponseReader(CODECS[api], exchange, 200);
  exchange.start(0);
  for (const [atMs, each] of timedEvents) {
    exchange.stamp(atMs, 0);
    reader.data(Buffer.from(event(each)));
  }
  reader.end();
  return exchange.reply;
}

const said = (delta, finish_reason = null) => ({ id: "c1", choices: [{ delta, finish_reason }] });
const ended = (atMs, reason, completion_tokens) => [
  atMs,
  { ...said({}, reason), usage: { prompt_tokens: 1, completion_tokens } },
];
const called = (given, index = 0) => said({ tool_calls: [{ index, function: given }] });

test.each([
  [["<think>", " so", "</think>", "\n\n", "Yes"], "Yes", 50, 3],
  [["\n<th", "ink>so</", "think", ">Yes"], "Yes", 40, 3],
  [["So", "</think>", "Yes"], "Yes", 30, 2],
  [["<think>", " so"], "", null, 2],
  [["Use", " <think>", "</think>"], "Use <think></think>", undefined, undefined],
  [["a <", " b"], "a < b", undefined, undefined],
])("the content %j has the answer %j", async (pieces, text, firstAnswerMs, reasoningTokens) => {
  const events = pieces.map((content, at) => [10 * (at + 1), said({ content })]);
  const reply = await replay("chat", [...events, ended(10 * pieces.length, "stop", pieces.length)]);
  expect(reply).toMatchObject({ text, firstAnswerMs, reasoningTokens, requestId: "c1" });
});

test("a tool call that comes whole holds the tokens before it", async () => {
  const reply = await replay("chat", [[400, called({ name: "sky", arguments: "{}" })], ended(410, "tool_calls", 31)]);
  expect(reply).toMatchObject({
    chunksMs: [400, 410],
    firstChunkTokens: 30,
    firstToolCallMs: 400,
    unexplainedTokens: undefined,
  });
  const inflated = await replay("chat", [
    [400, called({ name: "sky", arguments: "{}" })],
    ended(410, "tool_calls", 400),
  ]);
  expect(inflated.unexplainedTokens).toBeGreaterThan(300);
});

test("the tags that a parser holds back come before a streamed call's first chunk", async () => {
  const pieces = ['{"', "town", '":"', "Oslo", '"}'].map((piece, at) => [210 + 10 * at, called({ arguments: piece })]);
  const reply = await replay("chat", [[200, called({ name: "sky" })], ...pieces, ended(280, "tool_calls", 18)]);
  // Eight steps of 10 ms follow the first chunk.
  expect(reply).toMatchObject({ firstChunkTokens: 10, firstToolCallMs: 250, unexplainedTokens: undefined });
});

test("a call that ran to its limit is cut off, whatever the finish reason", async () => {
  const reply = await replay("chat", [[400, called({ name: "sky" })], ended(410, "tool_calls", 500)]);
  expect(await checkOutput(reply.unchecked)).toEqual({ toolCalls: { matched: 0, mismatched: 0, cutOff: 1 } });
});

test("a summary of reasoning leaves the count unconfirmed, and not in doubt", async () => {
  const usage = { input_tokens: 1, output_tokens: 400, output_tokens_details: { reasoning_tokens: 399 } };
  const reply = await replay("responses", [
    [900, { type: "response.reasoning_summary_text.delta", delta: "Thinking" }],
    [4000, { type: "response.output_text.delta", delta: "Yes" }],
    [4000, { type: "response.completed", response: { status: "completed", usage } }],
  ]);
  expect(reply).toMatchObject({
    firstAnswerMs: 4000,
    reasoningTokens: 399,
    unconfirmed: true,
    unexplainedTokens: undefined,
  });
});

test.each([
  ["responses", (delta, sequence_number) => ({ type: "response.output_text.delta", sequence_number, delta })],
  ["responses", (delta, sequence_number) => ({ delta, sequence_number, type: "response.output_text.delta" })],
  ["messages", (text) => ({ type: "content_block_delta", index: 0, delta: { type: "text_delta", text } })],
])("%s parses only the first of its plain events", async (api, eventOf) => {
  const words = Array.from({ length: 20 }, (_, at) => ` w${at}`);
  const read = vi.spyOn(CODECS[api], "read");
  const reply = await replay(
    api,
    words.map((word, at) => [at, eventOf(word, at)]),
  );
  expect([reply.text, read.mock.calls.length]).toEqual([words.join(""), 1]);
  read.mockRestore();
});

test.each([
  [{ type: "dict" }, "{}", "unchecked"],
  [{ allOf: [{ $ref: "#" }] }, "{}", "unchecked"],
  [{ pattern: "^(a+)+$" }, `"${"a".repeat(60)}!"`, "unchecked"],
  [{ $schema: "http://json-schema.org/draft-07/schema#", items: [{ type: "string" }] }, "[1]", "mismatched"],
  [{ prefixItems: [{ type: "string", format: "date" }] }, '["soon"]', "mismatched"],
  [{ $id: "same", ...WEATHER }, ARGUMENTS, "matched"],
  [{ $id: "same", additionalProperties: { type: "string" } }, '{"private":1}', "mismatched"],
  [true, "Sure!", "mismatched"],
])("under the schema %j, %s is %s", async (schema, json, verdict) => {
  const { jsonAnswers } = await checkOutput({ jsonAnswers: [{ schema, json, mayBeCut: false }] });
  expect(jsonAnswers[verdict]).toBe(1);
  expect(jsonAnswers.problem ?? "").not.toMatch(/private|soon|Sure/);
});
