import { readdirSync } from "node:fs";
import { expect, test } from "vitest";
import { scratchFile } from "../bench/support.ts";
import { DONE, delta, GOOD_STREAM, scriptedServer } from "../bench/targets/scripted-server.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { codesOf, FILES, listeningMock, recordsIn, stress } from "./stress-support.ts";
import { Shell } from "./support.ts";

const TRACE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:00:00,20,2\n2023-11-16 18:00:03,30,3\n";

test("1,000 streams are all open at once, on 1,000 connections that are kept", async () => {
  const waiting = [];
  const sockets = new Set();
  const { url } = await scriptedServer((response, { body }) => {
    if (body?.max_tokens !== 128) return response.end(GOOD_STREAM);
    sockets.add(response.socket);
    response.write(delta({ content: "a" }));
    if (waiting.push(response) === 1000) for (const each of waiting.splice(0)) each.end(DONE);
  });
  const { result } = await stress(url, "--concurrency 1000");
  expect(result).toMatchObject({ requests: { completed: 2000, failed: 0 }, inFlight: { peak: 1000 } });
  expect(sockets.size).toBe(1000);
});

test.each([
  ["error-event", "server", "failed this request on purpose"],
  ["empty-body", "empty", "no generated text"],
  ["silence", "lost-final", "hung after chunk 5"],
])("when every request meets %s, the run exits 1 and has no metrics", async (fault, cause, words) => {
  const { url } = await listeningMock({ fault, faultAfter: 1 });
  const { status, result, records } = await stress(url, "-c 2 -n 2 --max-tokens 5 --timeout 2");
  expect(status).toBe(1);
  expect(result).toMatchObject({ verdict: "invalid", rps: null, outputTokensPerS: null, ttftMs: null });
  expect(records.map(({ error }) => error)).toMatchObject(
    Array(2).fill({ cause, message: expect.stringContaining(words) }),
  );
});

test("a stream that stays open after [DONE] is a success, with no wait", async () => {
  const { url } = await listeningMock({ fault: "stay-open" });
  const { status, result } = await stress(url, "-c 2 -n 6 --timeout 86400");
  expect([status, result.requests.completed]).toEqual([0, 6]);
});

test("a rate that outgrows the open-file limit blames the limit, not the server", async () => {
  const { url } = await listeningMock({ ttftMs: 500 });
  const shell = new Shell();
  await shell.start(["stress", "--url", url, "--rate", "1000", "-n", "300", ...FILES], "ulimit -n 160").ended;
  expect(codesOf(shell.json("run.json"))).toContain("fd-limit");
  expect(new Set(recordsIn(shell).map(({ error }) => error?.cause))).toEqual(new Set([undefined, "fd-limit"]));
});

test("--duration starts what is due within it, and waits for the answers", async () => {
  const { url } = await listeningMock({ ttftMs: 300 });
  const { records } = await stress(url, "--rate 10 --ramp-to 30 --arrival constant --duration 1 --max-tokens 2");
  expect(records.map(({ outcome }) => outcome)).toEqual(Array(20).fill("completed"));
});

test("shards of a fixed concurrency share out the clients, their staggered starts and their conversations", async () => {
  const { url } = await listeningMock();
  const load = "-c 5 -n 5 --stagger 0.5 --turns 2 --dataset random:in=5,out=2";
  const { result, records } = await stress(url, load, "--shard 1/3");
  expect(result).toMatchObject({ interrupted: false, run: { concurrency: 2, planned: 4 } });
  expect(records.map(({ index, turn }) => `${index}.${turn}`)).toEqual(["1.0", "1.1", "4.0", "4.1"]);
  for (const { index, sentMs } of records) expect(sentMs).toBeGreaterThanOrEqual(100 * index);
});

test("a shard bounds how far the server's clock is from its own", async () => {
  const aheadMs = 7300;
  const { url } = await scriptedServer((response) =>
    response.setHeader("date", new Date(Date.now() + aheadMs).toUTCString()).end(GOOD_STREAM),
  );
  const { min, max } = (await stress(url, "-c 2 --shard 0/2")).result.run.serverClockAheadMs;
  expect([min <= aheadMs, aheadMs <= max, min > 0]).toEqual([true, true, true]);
});

test("--metrics-url is sampled in place of the server's own page", async () => {
  const page = await scriptedServer((response) => response.end("vllm:num_requests_waiting 7\n"));
  const { url } = await listeningMock({ ttftMs: 2000, metrics: false });
  const { result } = await stress(url, `-c 1 -n 1 --metrics-url ${page.url}`);
  expect(result.serverMetrics.waiting).toEqual({ mean: 7, max: 7 });
});

test("both commands replay a trace at its times", async () => {
  const [shell, trace] = [new Shell(), scratchFile(TRACE, "trace.csv")];
  const served = await stress((await listeningMock()).url, ["--dataset", trace], "--speed 10");
  await shell.run("throughput", trace, tinyModel("llama3"), "--speed", "10", ...FILES);
  for (const records of [served.records, recordsIn(shell)]) {
    expect(records).toMatchObject([
      { dueMs: 0, inputTokens: 20, outputTokens: 2 },
      { dueMs: 300, inputTokens: 30, outputTokens: 3 },
    ]);
  }
});

test("in-process, each run has a fresh engine, whose counts leave out the warm-up", async () => {
  const shell = new Shell();
  const flags = "-n 3 -c 2 --turns 2 --warmup 2 --runs 2 --rate 100".split(" ");
  expect((await shell.run("throughput", "random:in=40,out=4", tinyModel("llama3"), ...flags, ...FILES)).status).toBe(0);
  const { runs } = shell.json("run.json");
  const each = { tokens: { input: 3 * (40 + 84), cached: 3 * 32 }, engine: { stats: { outputTokens: 3 * 2 * 4 } } };
  expect(runs).toMatchObject([each, each]);
});

test("calibrate gives a row for each concurrency, and stops at Ctrl-C with those that it has", async () => {
  const shell = new Shell();
  const { status, stdout } = await shell.run("calibrate", "-c", "3,1", "--tokens", "3", "--json", "c.json");
  expect([status, stdout]).toEqual([0, expect.stringMatching(/^ +1 +\d.*\n +3 +\d/m)]);
  for (const { ttftErrorMs, mockLateMs } of shell.json("c.json").rows) {
    expect(ttftErrorMs.p50).toBeGreaterThanOrEqual(0.99 * mockLateMs.first - 1);
  }

  const { child, ended } = shell.start(["calibrate", "--tokens", "100000", "--json", "c.json"]);
  await new Promise((resolve) => child.stderr.on("data", (text) => text.includes("Requests") && resolve()));
  child.kill("SIGINT");
  expect([(await ended).status, shell.json("c.json").rows]).toEqual([130, []]);
});

test.each([
  ["--url ftp://127.0.0.1", "must be an http, https or grpc URL"],
  ["--burstiness 0.5", "Add --rate"],
  ["--rate 5 --arrival gamma", "needs --burstiness"],
  ["--rate 5 --stagger 1", "cannot be used with"],
  ["--rate 5 --speed 2", "cannot be used with"],
  ["--prompt hi --dataset random:in=1,out=1", "cannot be used with"],
  ["--shard 2/2", "I from 0 to N-1"],
  ["--shard 0/4 -c 3", "3 clients can't be shared among 4 shards"],
  ["--start-at 2001-01-01T00:00:00Z", "in the next 24 hours"],
  ["--start-at noon", "Unix time"],
  ["--extra-body [1]", "a JSON object"],
  ['--extra-body {"stream":false}', "Use --no-stream"],
  ["-H s3cret", "does not make an HTTP header"],
  ["--metrics-url 8002", "an http or https URL"],
  ["--model other", "lists no other, only: a, b"],
  ["--model=a --insecure", "needs an https URL"],
  ["--seed 1", "Choose one with --model:\n  a\n  b"],
])("stress %s is refused, and nothing is saved", async (flags, message) => {
  const { url } = await listeningMock({ models: /--(model|seed)/.test(flags) ? ["a", "b"] : ["a"] });
  const { status, stdout, stderr, shell } = await stress(url, flags);
  expect([status, stdout, stderr]).toEqual([2, "", expect.stringContaining(message)]);
  expect(stderr).not.toContain("s3cret");
  expect(readdirSync(shell.folder)).toEqual([]);
});
