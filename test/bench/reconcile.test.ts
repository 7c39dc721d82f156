import { describe, expect, test } from "vitest";
import { buildReport } from "../../src/bench/report/report.ts";
import { listMisses } from "../../src/bench/sweep/point.ts";
import { countMinInputTokens } from "../../src/bench/targets/reconcile.ts";
import { runOnServer, surveyServers } from "./simulated-servers.ts";
import { chatWith, DONE, delta, event, REQUEST, scriptedServer } from "./targets/scripted-server.ts";

const near = (value) => expect.closeTo(value, 0);

describe("a run is valid, with the right numbers", () => {
  const hidden = { limit: 100, reasoningShare: 0.8, reasoning: "hidden" };
  const tail = { textless: "tail", textlessShare: 35 / 40 };
  test.each([
    ["35 of 40 tokens have empty text", tail, 100, 880],
    ["the same, with no usage", { ...tail, usage: "none" }, 100, 880],
    ["the same, over Triton", { ...tail, dialect: "triton" }, 100, 880],
    ["those tokens are not sent at all", { ...tail, sendsEmpty: false }, 100, 880],
    ["the first tokens have empty text", { textless: "head" }, 100, 880],
    ["the same, with a role in every delta", { textless: "head", dialect: "lmdeploy" }, 100, 880],
    ["the same, with a short stall among them", { textless: "head", textlessShare: 0.9, stallMs: 39 }, 100, 919, 21],
    ["empty deltas are keep-alives", { ttftMs: 1000, keepAliveMs: 300, perChunk: 3 }, 1000, 1780],
    ["80 of 100 tokens are hidden reasoning", hidden, 1700, 2080],
    ["only the usage's total counts them", { ...hidden, reasoningInTotal: true }, 1700, 2080],
    ["they come after the first token", { reasoningShare: 0.5, reasoning: "hidden", beforeReasoning: 1 }, 100, 880],
    ["one answer in six is buffered", { buffersEvery: 6 }, 230, 880],
    ["ten tokens come in the first chunk", { limit: 20, firstChunk: 10 }, 280, 480],
    ["ten chunks come in the first flush", { limit: 20, heldChunks: 10 }, 280, 480],
    ["thinking comes as nested parts", { dialect: "mistral", reasoningShare: 0.5 }, 100, 880],
    ["four tokens a chunk, and no usage", { firstChunk: 4, perChunk: 4, usage: "none" }, 160, 880],
    ["the usage trails the finish", { perChunk: 3, trailerMs: 500 }, 100, 880],
  ])("when %s", async (_, server, ttftMs, e2eMs, tpotMs = 20) => {
    const { report, codes, measured } = await runOnServer(server);
    expect([report.verdict, codes]).toEqual(["valid", []]);
    expect(measured).toMatchObject({ ttftMs: near(ttftMs), tpotMs: near(tpotMs), e2eMs: near(e2eMs) });
    expect(report.meanOutputTokens).toBe(server.limit ?? 40);
  });
});

test("a long first bundle is not taken for the only one when later chunks hold several words", async () => {
  const { measured, truth } = await runOnServer({ limit: 22, firstChunk: 10, perChunk: 4, requests: 60 });
  expect(measured.tpotMs / truth.tpotMs).toBeCloseTo(1, 1);
});

test("bundles with no usage and an early stop are counted by a tokenizer, or not at all", async () => {
  const server = { perChunk: 4, usage: "none", lengthShare: 0.5, finishReason: "stop", mayStop: true };
  const without = await runOnServer(server);
  expect(without.codes).toEqual(["token-count"]);
  expect(without.report).toMatchObject({ outputTokensPerS: null, tpotMs: null, e2eMs: { p50: near(480) } });
  const { report } = await runOnServer({ ...server, hasTokenizer: true });
  expect(report).toMatchObject({ verdict: "valid", meanOutputTokens: 20, tpotMs: { p50: near(20) } });
});

const STOPS_AT_40 = { limit: 400, lengthShare: 0.1, finishReason: "stop", mayStop: true, usage: "continuous" };
const TRUNCATES = { promptTokens: 8000, contextTokens: 2050, identity: { protocol: "openai", software: "ollama" } };

test.each([
  ["short-input", TRUNCATES, /at most 2,050 in one.*OLLAMA_CONTEXT_LENGTH/],
  ["long-output", { limit: 10, lengthShare: 10 }, /1,200 tokens where 120 were asked for/],
  ["long-output", { limit: 10, lengthShare: 10, usage: "none" }, /1,200 tokens where 120/],
  ["long-output", { lengthShare: 3, textless: "tail", textlessShare: 0.8, usage: "none" }, /where 480 were asked/],
  ["token-count", { usageExtra: 128 }, /claims 2,016 tokens for 12 answers, but what came holds at most 480/],
  ["token-count", { lengthShare: 0.5, usageFactor: 2 }, /claims 480 tokens/],
  ["token-count", { limit: 100, reasoningShare: 0.8, reasoning: "unreported" }, /claims 1,200 tokens/],
  ["token-count", { limit: 100, lengthShare: 0.2, inventedReasoning: 80 }, /claims 1,200 tokens/],
  ["token-count", { ...STOPS_AT_40, usageExtra: 128, ttftMs: 3000 }, /claims 2,016 tokens/],
  ["token-count", { ...STOPS_AT_40, usageExtra: 60 }, /claims 1,200 tokens/],
  ["token-count", { lengthShare: 0.5, usage: "none" }, /could not be counted/],
  ["token-count", { dialect: "unknown", reasoningShare: 0.5 }, /"delta.thought.value"/],
  ["short-output", { lengthShare: 3 / 40, finishReason: null, usage: "none" }, /12 answers ended before/],
  ["short-output", { lengthShare: 0.5, mayStop: true }, /240 of 480 tokens/],
])("%s makes a run suspect: %j", async (code, server, message) => {
  const { report, codes } = await runOnServer(server);
  expect([report.verdict, codes]).toEqual(["suspect", [code]]);
  expect(report.findings[0].message).toMatch(message);
});

test("usage with no output has an end-to-end latency, and misses an SLO on what was not measured", async () => {
  const slo = { ttftMs: 1 };
  const { report, records, codes } = await runOnServer({ reasoningShare: 1, reasoning: "hidden", slo });
  expect(codes).toEqual(["token-count"]);
  expect(report).toMatchObject({ ttftMs: null, tpotMs: null, e2eMs: { p50: near(880) }, goodput: { share: 0 } });
  expect(listMisses(report, { slo, percentile: "p99" })).toEqual(["TTFT p99 could not be measured"]);
  expect(buildReport(records, { maxErrorRate: 0, slo: { e2eMs: 900 } }).goodput.share).toBe(1);
});

test("a check that could not be made is listed", async () => {
  const listed = async (server) => (await runOnServer(server)).report.checksNotMade.map(({ code }) => code);
  expect(await listed({})).toEqual(["cache-warm", "kv-thrash"]);
  expect(await listed({ perChunk: 4 })).toContain("token-count");
  expect(await listed({ perChunk: 4, hasTokenizer: true })).not.toContain("token-count");
  expect(await listed({ usage: "none" })).toEqual(["short-input", "token-count", "cache-warm", "kv-thrash"]);
});

test("a count far past the limit is not excused by being slightly more than can have arrived", async () => {
  const { records } = await runOnServer({});
  const inflated = records.map((each) => ({ ...each, outputTokens: 168, unexplainedTokens: 1 }));
  expect(buildReport(inflated, { maxErrorRate: 0 }).findings[0].code).toBe("long-output");
});

test("a prompt's least length holds for any tokenizer, and for turns whose history had tokens with no text", () => {
  const least = (prompt, inputTokens, isExact, turn = 0) => countMinInputTokens({ prompt, inputTokens, turn }, isExact);
  expect(least("internationalization ".repeat(100), 525, false)).toBe(100);
  expect(least("汉".repeat(1000), 1000, false)).toBe(401);
  expect(least('{"id":7,"isn\'t":true},'.repeat(100), 550, false)).toBe(400);
  expect(least("x=1;".repeat(250), 1000, true)).toBe(700);
  expect(least([{ content: "a b" }, { content: "c" }], 1000, true, 1)).toBe(3);
});

test("reasoning that the usage counts apart from the completion is output too", async () => {
  const details = { completion_tokens_details: { reasoning_tokens: 7 } };
  const usage = { prompt_tokens: 9, completion_tokens: 1, total_tokens: 17, ...details };
  const body = delta({ content: "a" }, "stop") + event({ choices: [], usage }) + DONE;
  const { url } = await scriptedServer((response) => response.end(body));
  expect(await (await chatWith(url))()).toMatchObject({ outputTokens: 8, hiddenTokens: 7 });
});

test.each([
  [{ choices: [{ delta: { content: { value: "b" } } }] }, "delta.content.value"],
  [{ choices: [{ delta: { content: [{ type: "audio", data: "b" }] } }] }, "delta.content.data"],
  [{ choices: [{ index: 0, generated: "b" }] }, "generated"],
  [{ token: { id: 1, text: "b" } }, "token.text"],
  [{ choices: [{ index: 0, content_filter_results: { hate: { severity: "safe" } } }] }, undefined],
  [{ choices: [], prompt_filter_results: [{ severity: "safe" }] }, undefined],
  [{ choices: [{ delta: { tool_calls: [{ id: "call", type: "function", index: 0 }] } }] }, undefined],
])("the event %j has the unknown field %s", async (odd, unknownDelta) => {
  const body = delta({ content: "a" }) + event(odd) + delta({ content: "c" }, "stop") + DONE;
  const { url } = await scriptedServer((response) => response.end(body));
  expect(await (await chatWith(url))()).toMatchObject({ outcome: "completed", unknownDelta });
});

test.each([
  ["text", delta({ content: " on" })],
  ["empty deltas", delta({ content: "" })],
  ["text after its finish", delta({ content: " on" }, "length")],
])("a stream of %s that never ends fails, and its connection is closed", async (_, again) => {
  let closed: Promise<void>;
  const { url } = await scriptedServer((response) => {
    const timer = setInterval(() => response.write(again.repeat(500)), 1);
    closed = new Promise((resolve) => response.on("close", resolve)).then(() => clearInterval(timer));
  });
  const reply = await (await chatWith(url))(undefined, REQUEST);
  expect(reply.error).toEqual({ cause: "long-output", message: expect.stringContaining("a limit of 4 tokens") });
  await closed;
});

test("of 200 seeded servers, no valid run is over 5% wrong (the full tests run 2,000)", async () => {
  const { wrong, doubted, honest } = await surveyServers(0, 200);
  expect(wrong).toEqual([]);
  expect(doubted.length).toBeLessThan(0.02 * honest);
});
