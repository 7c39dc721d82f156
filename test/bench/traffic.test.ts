import { expect, test } from "vitest";
import { pooledReport } from "../../src/bench/report/pooled.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { reportText } from "../../src/bench/report/text.ts";
import { MetricsSampler } from "../../src/bench/server-metrics.ts";
import { record } from "./support.ts";

/** `count` requests to a server, 100 ms apart, each of 8 tokens from 20 to 90 ms after it was sent. */
function requests(count, fieldsAt = (_index, _atMs) => ({}), run = {}) {
  return Array.from({ length: count }, (_, index) => {
    const atMs = 100 * index;
    return record({
      run: { ...record().run, planned: count, ...run },
      index,
      tokenSource: "usage",
      inputTokens: 1000,
      askedTokens: 8,
      outputTokens: 8,
      finishReason: "length",
      dueMs: atMs,
      sentMs: atMs,
      endMs: atMs + 90,
      chunksMs: [20, 30, 40, 50, 60, 70, 80, 90].map((ms) => atMs + ms),
      ...fieldsAt(index, atMs),
    });
  });
}

const report = (records, options = {}) => buildReport(records, { maxErrorRate: 0, ...options });
const codes = ({ findings }) => findings.map(({ code }) => code);
const notChecked = ({ checksNotMade }) => checksNotMade.map(({ code }) => code);
const text = (result) => reportText(result, [], []);

test("a plain run has no metrics of other traffic, and gives each user's speed", () => {
  const result = report(requests(100));
  for (const key of ["inputs", "reasoning", "firstAnswerMs", "toolCalls", "byTurn", "byModel", "hitRate"])
    expect(result[key], key).toBeUndefined();
  expect(result.outputTokensPerSPerUser).toBe(100);
});

test("embeddings give inputs and tokens a second, and are valid without output", () => {
  const embedding = { inputs: 4, askedTokens: 0, outputTokens: 0, chunksMs: [], finishReason: undefined };
  const result = report(requests(100, () => embedding, { streamed: false }));
  expect(result).toMatchObject({ verdict: "valid", findings: [], inputs: 400, outputTokensPerS: null, ttftMs: null });
  expect(result.inputsPerS).toBeCloseTo(400 / 9.99);
  expect(result.totalTokensPerS).toBeCloseTo(100_000 / 9.99);
  expect(result.e2eMs.p50).toBe(90);
  expect(notChecked(result)).toEqual(["cache-warm"]);
  expect(text(result)).toMatch(/Throughput +40\.0 inputs\/s, 10,010\.0 total tokens\/s/);
  expect(text(result)).not.toContain("TTFT");

  const mixed = report(requests(100, (index) => (index % 2 ? embedding : {})));
  expect(mixed).toMatchObject({ verdict: "valid", meanOutputTokens: 8, inputs: 200 });
});

test("reasoning is split from the answer, whether it is streamed, hidden or never ends", () => {
  const kinds = [
    (atMs) => ({ reasoningTokens: 5, firstAnswerMs: atMs + 70 }),
    () => ({ reasoningTokens: 8, firstAnswerMs: null }),
    () => ({ hiddenTokens: 2 }),
  ];
  const result = report(requests(3, (index, atMs) => kinds[index](atMs)));
  expect(result.reasoning).toEqual({ tokens: 15, answerTokens: 9, unanswered: 1 });
  expect(result.firstAnswerMs).toMatchObject({ min: 20, max: 70, mean: 45 });
  expect(result.ttftMs.max).toBe(20);
});

test("a tool call that comes whole and early is neither buffered nor short", () => {
  const call = (_, atMs) => ({
    askedTokens: 128,
    outputTokens: 30,
    firstChunkTokens: 30,
    chunksMs: [atMs + 90],
    firstToolCallMs: atMs + 90,
    finishReason: "tool_calls",
    mayStop: true,
    toolCalls: { matched: 1, mismatched: 0 },
  });
  const result = report(requests(100, call));
  expect(result).toMatchObject({ verdict: "valid", findings: [], tpotMs: null, firstToolCallMs: { p50: 90 } });
  expect(notChecked(result)).toEqual(expect.arrayContaining(["buffered-stream", "short-output"]));

  const prose = (index, atMs) => ({ ...call(index, atMs), toolCalls: undefined, mayStop: undefined });
  expect(codes(report(requests(100, prose)))).toEqual(["buffered-stream", "short-output"]);
});

test("output that breaks its schema is suspect, and output that was cut off is only unchecked", () => {
  const good = { matched: 1, mismatched: 0 };
  const bad = report(
    requests(100, (index) => ({
      jsonAnswers: index % 50 === 7 ? { matched: 0, mismatched: 1, problem: "/age must be integer" } : good,
    })).reverse(),
  );
  expect(bad.verdict).toBe("suspect");
  expect(bad.findings).toMatchObject([{ code: "bad-output" }]);
  expect(bad.findings[0].message).toContain(
    "2 of 100 JSON answers did not match the schema (request 7: /age must be integer)",
  );
  expect(text(bad)).toContain("98 of 100 match the schema (98.0%)");

  const cut = report(requests(100, () => ({ toolCalls: { matched: 0, mismatched: 0, cutOff: 1 } })));
  expect(cut.verdict).toBe("valid");
  expect(notChecked(cut)).toContain("bad-output");
});

test("429s count as errors, and give the rate that was allowed after the burst", () => {
  const refused = {
    outcome: "failed",
    chunksMs: [],
    error: { cause: "http-429", message: "Slow down", retryAfterMs: 1000 },
  };
  const result = report(requests(100, (index) => (index >= 30 && index % 2 ? refused : {})));
  expect(result).toMatchObject({ verdict: "invalid", requests: { failed: 35 } });
  expect(codes(result)).toEqual(["rate-limited", "few-samples"]);
  expect(result.findings[0].message).toMatch(
    /^35 of 100 requests got 429.* allowed about 5 requests\/s.* up to 1\.0 s/,
  );

  const withErrors = requests(
    100,
    (index) => [refused, { ...refused, error: { cause: "http-500", message: "" } }][index],
  );
  const { findings } = report(withErrors);
  expect(findings[0].message).toMatch(/^1 of 100 requests failed/);
  expect(findings[1].message).toContain("too short a run");
});

test("cancelled requests are counted, and are in neither the latencies nor the errors", () => {
  const cancel = (atMs) => ({ outcome: "cancelled", outputTokens: 1, chunksMs: [atMs + 5], endMs: atMs + 5 });
  const result = report(requests(200, (index, atMs) => (index % 2 ? cancel(atMs) : {})));
  expect(result).toMatchObject({ verdict: "valid", interrupted: false, findings: [], shares: { error: 0 } });
  expect(result.requests).toMatchObject({ sent: 200, completed: 100, cancelled: 100 });
  expect(result.ttftMs.min).toBe(20);
});

test("a changed workload is suspect, and says how", () => {
  const records = requests(100, (index) => (index < 3 ? { changed: "seed was left out" } : {}));
  const result = report(records, { workloadChanges: ["Roles were joined into one text."] });
  expect(result.verdict).toBe("suspect");
  expect(result.findings[0].message.split("\n").slice(1)).toEqual([
    "Roles were joined into one text.",
    "seed was left out (3 requests)",
  ]);
});

const shared = (cachedTokens) => (index) => ({
  cacheableTokens: index && 400,
  ownTokens: 500,
  cachedTokens: index && cachedTokens,
});

test("the hit rate is shown beside what the workload allows, and a cold cache leaves the verdict alone", () => {
  const run = { expectsCacheHits: true };
  const warm = report(requests(100, shared(784), run));
  expect(warm.findings).toEqual([]);
  expect(text(warm)).toMatch(/Cache hit rate +77\.6%; the workload allows 79\.2%/);

  const cold = report(requests(100, shared(16), run));
  expect(cold).toMatchObject({ verdict: "valid", findings: [{ code: "cache-cold" }] });
  expect(pooledReport(warm, [warm, cold]).hitRate.seen).toBeCloseTo(0.396);

  const silent = requests(100, (index) => ({ ...shared(0)(index), cachedTokens: undefined }), run);
  expect(notChecked(report(silent))).toContain("cache-cold");
  expect(codes(report(silent, { serverMetrics: { prefixCache: null, prefixCacheOff: true } }))).toEqual(["cache-cold"]);
});

test("hits on a file's tag and opening words, or on each text's template, are no warm cache", () => {
  const short = (cachedTokens, mayHitTokens) =>
    codes(report(requests(100, () => ({ inputTokens: 40, ownTokens: 40, cachedTokens, mayHitTokens }))));
  expect([short(21, 24), short(39, 24), short(21, undefined)]).toEqual([[], ["cache-warm"], ["cache-warm"]]);

  const batches = requests(100, () => ({ inputs: 8, askedTokens: 0, outputTokens: 0, chunksMs: [] }));
  const withHits = (hits) => report(batches, { serverMetrics: { prefixCache: { hits, queries: 100_000 } } });
  expect([codes(withHits(800 * 32)), codes(withHits(90_000))]).toEqual([[], ["cache-warm"]]);
  const reranks = batches.map((batch) => ({ ...batch, mayHitTokens: 300 }));
  expect(codes(report(reranks, { serverMetrics: { prefixCache: { hits: 90_000, queries: 100_000 } } }))).toEqual([]);
});

test("requests that all left before any prompt was read are not expected to hit", () => {
  const atOnce = (index) => ({ ...shared(0)(index), dueMs: 0, sentMs: 0 });
  expect(codes(report(requests(100, atOnce, { expectsCacheHits: true })))).not.toContain("cache-cold");
});

test("results by turn show a growing context, in ranges for a long session", () => {
  const result = report(
    requests(41, (turn) => (turn < 40 ? { turn, inputTokens: 100 * (turn + 1) } : { turn: 0, agent: 1 })),
  );
  const rows = result.byTurn.map(({ name, requests, meanInputTokens }) => [name, requests, meanInputTokens]);
  expect(rows.slice(6)).toEqual([
    ["7", 1, 700],
    ["8", 1, 800],
    ["9-16", 8, 1250],
    ["17-32", 16, 2450],
    ["33-64", 8, 3650],
    ["subagents", 1, 1000],
  ]);
});

test("results by model keep a bounded number of groups, and lose no request", () => {
  const { byModel } = report(requests(200, (index) => ({ model: `lora-${index}` })));
  expect(byModel).toHaveLength(65);
  expect(byModel.at(-1)).toMatchObject({ name: "others", requests: 136 });
});

test("draft acceptance is the counters' growth over the run, and synthetic prompts or forced answers get a warning", async () => {
  const page = (drafts, drafted, accepted) =>
    `vllm:spec_decode_num_drafts_total{engine="0"} ${drafts}\nvllm:spec_decode_num_draft_tokens_total{engine="0"} ${drafted}\n` +
    `vllm:spec_decode_num_accepted_tokens_total{engine="0"} ${accepted}\nvllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 9`;
  const pages = [page(10, 40, 40), page(110, 440, 140)];
  const serverMetrics = await (await MetricsSampler.start(async () => pages.shift())).stop();
  expect(serverMetrics.speculation).toEqual({ acceptanceRate: 0.25, acceptedLength: 2 });

  const natural = requests(100).map((record) => ({ ...record, run: { ...record.run, expectsShortOutput: true } }));
  const real = report(natural, { serverMetrics });
  expect(real.findings).toEqual([]);
  expect(text(real)).toMatch(/Draft tokens +25\.0% accepted, 2\.00 tokens a step/);
  const synthetic = report(natural, { serverMetrics, syntheticPrompts: true });
  expect(synthetic).toMatchObject({ verdict: "valid", findings: [{ code: "synthetic-drafts" }] });
  const forced = report(requests(100), { serverMetrics });
  expect(forced).toMatchObject({ verdict: "valid", findings: [{ code: "forced-drafts" }] });
  const withTools = requests(100, () => ({ mayStop: true }));
  expect(report(withTools, { serverMetrics }).findings).toEqual([]);

  const codes = (records) => report(records, { serverMetrics }).findings.map(({ code }) => code);
  const halfShort = (finishReason) => requests(100, (index) => (index % 2 ? { askedTokens: 64, finishReason } : {}));
  expect(codes(requests(100, undefined, { droppedIgnoreEos: true }))).toEqual([]);
  expect(codes(halfShort("stop"))).toEqual(["short-output"]);
  expect(codes(halfShort("length"))).toEqual(["short-output", "forced-drafts"]);
});
