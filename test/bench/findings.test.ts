import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { buildReport } from "../../src/bench/report/report.ts";
import { packagePath } from "../../src/paths.ts";
import { BATCHERS, falseAlarms, runOnBatcher, runOnRoomy } from "./simulated-runs.ts";

const { GPU, CPU } = BATCHERS;
const LOAD = { concurrency: 26, count: 104, input: 128, output: 64 };
const healthy = (fields = (_) => ({})) => runOnBatcher(LOAD, GPU).map((each) => ({ ...each, ...fields(each) }));

/** The messages by their codes. */
function found(records, options = {}) {
  const { findings } = buildReport(records, { maxErrorRate: 1, ...options });
  return Object.fromEntries(
    findings.filter(({ code }) => code !== "few-samples").map((each) => [each.code, each.message]),
  );
}

const saying = (pattern) => expect.stringMatching(pattern);

test("healthy servers raise no finding, under loads of many kinds", () => {
  expect(falseAlarms(0, 100)).toEqual([]);
});

test.each([
  ...["serve", "llama"].flatMap((server) =>
    ["c8", "mixed", "rate", "whole"].map((load) => [`${server}-${load}`, {}] as const),
  ),
  ["serve-2slots", { serialised: saying(/at most 2 requests at once while up to 8/) }],
  ["llama-1slot", { serialised: saying(/at most 1 request at once while up to 6/) }],
])("the real run %s", (name, findings) => {
  const lines = readFileSync(packagePath("test/fixtures/records", `${name}.jsonl`), "utf8")
    .trim()
    .split("\n");
  expect(found(lines.map((line) => JSON.parse(line)))).toEqual(findings);
});

describe("serialised", () => {
  test.each([
    [LOAD, 1, "at most 1 request at once while up to 26"],
    [{ ...LOAD, spread: 1 }, 4, "at most 4 requests at once while up to 26"],
    [{ ...LOAD, count: 26 }, 2, "at most 2 requests"],
    [{ ...LOAD, concurrency: 0, perS: 10 }, 1, "at most 1 request"],
    [{ ...LOAD, streamed: false }, 1, "about 1 request"],
    [{ ...LOAD, streamed: false }, 4, "about 4 requests"],
    [{ ...LOAD, output: 1 }, 1, "about 1 request.*busy reading prompts"],
  ])("%j on %i slots", (load, slots, message) => {
    expect(found(runOnBatcher(load, { ...GPU, slots }))).toEqual({ serialised: saying(message) });
  });

  test.each([
    ["a few more requests than slots", runOnBatcher(LOAD, { ...GPU, slots: 20 })],
    ["one slot that keeps up", runOnBatcher({ ...LOAD, concurrency: 0, perS: 0.1 }, { ...GPU, slots: 1 })],
    ["a slow first token", runOnRoomy({ ...LOAD, staggerMs: 5000 }, { ttftMs: 5000, ttftSpread: 0.3, gapMs: 2 })],
    ["a batch that is busy with prompts", runOnBatcher({ ...LOAD, output: 1 }, CPU)],
  ])("is not %s", (_, records) => expect(found(records)).toEqual({}));

  test.each([
    [
      { protocol: "triton-grpc" },
      /instance_group.*bls_instance_count, 1 by default.*tensorrt_llm_bls\/config.pbtxt.*ensemble/,
    ],
    [{ protocol: "triton-http", software: "llmbench" }, /--max-batch-size/],
    [{ protocol: "openai-chat", software: "llama.cpp" }, /--parallel/],
    [{ protocol: "openai-chat", software: "constructor" }, /batch size or slots/],
  ])("has advice for %j", (server, advice) => {
    expect(found(runOnBatcher(LOAD, { ...GPU, slots: 1 }), { server }).serialised).toMatch(advice);
  });
});

describe("pauses", () => {
  test.each([1, 4])("of all streams are a stall, with its time, at %i tokens a chunk", (tokensPerChunk) => {
    const records = runOnBatcher(
      { ...LOAD, spread: 0.3, tokensPerChunk },
      { ...GPU, stall: { atMs: 500, forMs: 2000 } },
    );
    expect(found(records)).toEqual({ stall: saying(/^All 26 streams fell silent for 2.0 s, 0.5 s into/) });
  });

  test("of some, while others flow, are thrashing", () => {
    const records = runOnBatcher(LOAD, { ...GPU, preempt: { every: 20, forMs: 1500 } });
    expect(found(records)).toEqual({ "kv-thrash": saying(/paused and resumed \d+ times .* 1.5 s/) });
    expect(found(records, { serverMetrics: { preemptions: 0 } })["kv-thrash"]).toContain("counted no preemption");
  });

  test("for long prompts are neither", () => {
    const records = runOnBatcher(
      { ...LOAD, input: 4000, spread: 0.3 },
      { ...GPU, msPerToken: 0.3, promptsFirst: true },
    );
    expect(buildReport(records, { maxErrorRate: 0 }).itlMs.max).toBeGreaterThan(2000);
    expect(found(records)).toEqual({});
  });

  test("of a suspended client are its own, however few requests they touch", () => {
    const records = runOnBatcher({ ...LOAD, count: 3000, output: 8 }, { ...GPU, stall: { atMs: 500, forMs: 12_000 } });
    const lagOf = ({ sentMs, endMs }) => ({ ...lagging({})().lag, suspendedMs: endMs - sentMs > 12_000 ? 12_000 : 0 });
    expect(found(records.map((each) => ({ ...each, lag: lagOf(each) })))).toEqual({
      "client-lag": saying(/did not run for 12.0 s/),
    });
  });

  test("of the client are its own", () => {
    const lag = { sendMs: 0, firstReadMs: 0, worstReadMs: 1000 };
    const records = runOnBatcher({ ...LOAD, count: 26 }, { ...GPU, stall: { atMs: 500, forMs: 1900 } });
    expect(Object.keys(found(records.map((each) => ({ ...each, lag }))))).toEqual(["client-lag"]);
  });
});

const spaced = (gapMs) => (each) => ({ chunksMs: each.chunksMs.map((_, at) => each.endMs - (63 - at) * gapMs) });
const lagging = (lag) => () => ({ lag: { sendMs: 0, firstReadMs: 0, worstReadMs: 0, ...lag } });

test.each([
  ["buffered-stream", "one chunk an answer", (each) => ({ chunksMs: [each.endMs] })],
  ["buffered-stream", "a proxy's hurried writes", spaced(0.3)],
  [undefined, "a model of 1,000 tokens/s", spaced(1)],
  ["short-output", "half the tokens", () => ({ outputTokens: 32, finishReason: "stop" })],
  [
    undefined,
    "half the tokens, as allowed",
    (each) => ({ outputTokens: 32, run: { ...each.run, expectsShortOutput: true } }),
  ],
  [
    "token-count",
    "fewer chunks than the limit that was reached",
    () => ({ outputTokens: 32, tokenSource: "chunks", finishReason: "length" }),
  ],
  ["cache-warm", "half of each prompt cached", () => ({ cachedTokens: 64, ownTokens: 128 })],
  [undefined, "a template that is most of a prompt", () => ({ inputTokens: 50, cachedTokens: 35, ownTokens: 12 })],
  [undefined, "a template that nothing counted", () => ({ inputTokens: 8, cachedTokens: 24, inputSource: "workload" })],
  [
    undefined,
    "hits that were asked for",
    (each) => ({ cachedTokens: 128, run: { ...each.run, expectsCacheHits: true } }),
  ],
  ["client-lag", "late reading", lagging({ firstReadMs: 30 })],
  ["client-lag", "late sending", lagging({ sendMs: 200 })],
  [undefined, "a millisecond's lag", lagging({ sendMs: 1, firstReadMs: 1, worstReadMs: 3 })],
])("the finding is %s for %s", (code, _, fields) => {
  expect(Object.keys(found(healthy(fields)))).toEqual(code ? [code] : []);
});

test("a send delay says how much of it is in the client's lag", () => {
  const late = lagging({ sendMs: 200 });
  expect(found(healthy(late))["client-lag"]).toMatch(/send delay was 200\.0 ms.*"Client's lag" include none/);
  const scheduled = healthy((each) => ({ ...late(), dueMs: each.sentMs - 200 }));
  expect(found(scheduled)["client-lag"]).toMatch(/"Client's lag" include 200\.0 ms/);
});

test("clumps are no sign of buffering where long drafts are accepted", () => {
  const clumped = healthy().map((record) => ({
    ...record,
    chunksMs: record.chunksMs.map((_, at, all) => all[at - (at % 16)]),
  }));
  const codes = (acceptedLength: number) =>
    Object.keys(found(clumped, { serverMetrics: { speculation: { acceptanceRate: 0.9, acceptedLength } } }));
  expect(codes(2)).toContain("buffered-stream");
  expect(codes(16)).not.toContain("buffered-stream");
});

test("the server's own counters are evidence too", () => {
  const serverMetrics = { preemptions: 4, prefixCache: { hits: 12_000, queries: 13_312 } };
  expect(found(healthy(), { serverMetrics, server: { protocol: "openai-chat", software: "vllm" } })).toEqual({
    "cache-warm": saying(/90.1%.*server's metrics.*--no-enable-prefix-caching/),
    "kv-thrash": saying(/counted 4 preemptions.*--max-num-seqs/),
  });
});

test("errors are grouped, and a server's words can't drive the terminal", () => {
  const fail = ({ index }) => {
    const error =
      index % 4
        ? { cause: "http-503", message: `Request ${index}\n\x1b[2Jrefused` }
        : { cause: "fd-limit", message: "EMFILE" };
    return { outcome: "failed", error, chunksMs: [] };
  };
  expect(found(healthy(fail))).toEqual({
    errors: saying(/\n78 x http-503: Request 1 \[2Jrefused\n26 x fd-limit: EMFILE\nThe server is shedding load/),
    "fd-limit": saying(/^26 requests .* ulimit -n \d+$/),
  });
});
