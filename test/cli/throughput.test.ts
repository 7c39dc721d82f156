import { existsSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { buildReport } from "../../src/bench/report/report.ts";
import { modelFixture, tinyModel } from "../support/tiny-model.ts";
import { FILES, recordsIn } from "./stress-support.ts";
import { SAMPLE, Shell } from "./support.ts";

const model = tinyModel("llama3");
const SHAPE = "random:in=40,out=8";
const codesOf = (result: { findings: { code: string }[] }) => result.findings.map(({ code }) => code);

test("a run prints its report, and saves records from which every metric follows", async () => {
  const shell = new Shell();
  const { status, stdout } = await shell.run(
    "throughput",
    SAMPLE,
    model,
    "-n",
    "6",
    "-c",
    "4",
    "--json",
    "run.json",
    "--records",
    "run.jsonl",
  );
  expect(status).toBe(0);
  for (const label of [
    "RPS",
    "Throughput",
    "TTFT",
    "TPOT",
    "ITL",
    "End-to-end",
    "Executor busy",
    "Preemptions",
    "Peak cache use",
  ]) {
    expect(stdout).toMatch(new RegExp(`^${label} +\\d`, "m"));
  }
  expect(readdirSync(shell.folder).sort()).toEqual([
    "llmbench-results",
    "profile_throughput.csv",
    "run.json",
    "run.jsonl",
  ]);
  expect(shell.lines("profile_throughput.csv")).toEqual([
    expect.stringMatching(/^batch,/),
    expect.stringMatching(/^4,6,.*,0,valid,/),
  ]);

  const records = shell.lines("run.jsonl").map((line) => JSON.parse(line));
  expect(records.map(({ index }) => index).sort()).toEqual([0, 1, 2, 3, 4, 5]);
  for (const record of records) expect(record.chunksMs).toHaveLength(record.askedTokens);
  const result = shell.json("run.json");
  expect(result).toMatchObject(buildReport(records, { maxErrorRate: 0 }));
  expect(result).toMatchObject({
    verdict: "valid",
    tokens: { cached: 0 },
    settings: { workload: records[0].run.workload, topK: 1, topP: 0.8, temperature: 0.8 },
    engine: { info: { maxBatchSize: 4 }, stats: { heldBlocks: 0 } },
    environment: { node: process.versions.node },
  });
  expect(result.peakMemoryBytes).toBeGreaterThan(2 ** 24);
});

test("an lmdeploy command line runs, and hears what has no effect", async () => {
  const shell = new Shell();
  const flags =
    "-n 3 --backend turbomind --tp 1 --quant-policy 0 --model-format hf --top-p 0.5 --stream-output --log-level WARNING";
  const { status, stdout, stderr } = await shell.run(
    "throughput",
    SHAPE,
    model,
    ...flags.split(" "),
    "--json",
    "/dev/stdout",
  );
  expect(status).toBe(0);
  expect(JSON.parse(stdout)).toMatchObject({ tokens: { input: 120, output: 24 }, settings: { streamOutput: true } });
  expect(stderr).toMatch(/--top-p has no effect while --top-k is 1.*\n.*turbomind.*means auto/);
});

test("a synthetic dataset runs on dummy weights with only a config, and --append adds a row", async () => {
  const shell = new Shell();
  writeFileSync(shell.path("config.json"), JSON.stringify(modelFixture("llama3").config));
  for (const count of ["2", "3"]) {
    expect((await shell.run("throughput", SHAPE, ".", "--dummy-weights", "-n", count, "--append")).status).toBe(0);
  }
  expect(shell.lines("profile_throughput.csv").map((line) => line.split(",")[1])).toEqual(["num_promts", "2", "3"]);
});

test("repeated prompts show as cache-warm, which --strict fails", async () => {
  const shell = new Shell();
  const conversations = ["Tell me about the sea. ".repeat(10), "It is deep and wide."].map((value) => ({ value }));
  writeFileSync(shell.path("one.jsonl"), JSON.stringify({ conversations }));
  const { status, stderr } = await shell.run(
    "throughput",
    "one.jsonl",
    model,
    "-n",
    "3",
    "-c",
    "1",
    "--repeat",
    "--strict",
    "--json",
    "run.json",
  );
  expect(status).toBe(1);
  expect(stderr).toContain("repeated in 2 requests of 3");
  expect(shell.json("run.json").verdict).toBe("suspect");
  expect(codesOf(shell.json("run.json"))).toContain("cache-warm");
});

test("requests too large for the cache fail alone", async () => {
  const shell = new Shell();
  const exchange = (prompt: string) => ({ conversations: [{ value: prompt }, { value: "It is deep and wide." }] });
  writeFileSync(
    shell.path("two.json"),
    JSON.stringify([exchange("Tell me about the sea. ".repeat(14)), exchange("What is the sea like?")]),
  );
  const args = [
    "throughput",
    "two.json",
    model,
    "--cache-blocks",
    "4",
    "--cache-block-seq-len",
    "16",
    "--json",
    "run.json",
  ];
  expect(await shell.run(...args)).toMatchObject({
    status: 1,
    stdout: expect.stringContaining("1 of 2 requests failed"),
  });
  expect(shell.json("run.json")).toMatchObject({ verdict: "invalid", requests: { sent: 2, completed: 1, failed: 1 } });
  expect((await shell.run(...args, "--max-error-rate", "0.5")).status).toBe(0);
});

test("an answer too long for the cache is refused with that cause, and no step is run for it", async () => {
  const shell = new Shell();
  const flags = ["-n", "2", "--cache-blocks", "2", "--json", "run.json"];
  const { status, stdout } = await shell.run("throughput", "random:in=40,out=60", model, ...flags);
  expect(status).toBe(1);
  expect(stdout).toMatch(/2 x engine: .*the whole cache of 64 tokens.*--cache-blocks/);
  expect(shell.json("run.json").engine.stats.steps).toBe(0);
});

test.each([
  ["-n 4", "4 requests, concurrency 4, of which 2 run at once"],
  ["-n 2 --max-tokens 3", "2 requests, answers of 3 tokens, concurrency 2 (4 allowed)"],
])("the report says what ran, and whether the batch size made requests queue: %s", async (flags, words) => {
  const all = `${flags} -c 4 --max-batch-size 2`.split(" ");
  const { stdout } = await new Shell().run("throughput", "random:in=8,out=2", model, ...all);
  expect(stdout).toContain(`random:in=8,out=2: ${words}\n`);
});

test("Ctrl-C reports and saves what finished", async () => {
  const shell = new Shell();
  const { child, ended } = shell.start([
    "throughput",
    SHAPE,
    model,
    "-n",
    "10000000",
    "-c",
    "4",
    "--json",
    "run.json",
    "--records",
    "run.jsonl",
  ]);
  await vi.waitUntil(() => statSync(shell.path("run.jsonl"), { throwIfNoEntry: false })?.size, 100_000);
  child.kill("SIGINT");
  expect(await ended).toMatchObject({ status: 130, stdout: expect.stringContaining("interrupted") });
  const { requests, verdict } = shell.json("run.json");
  expect([verdict, requests.failed]).toEqual(["suspect", 0]);
  expect(requests.completed).toBeGreaterThan(0);
  expect(shell.lines("run.jsonl")).toHaveLength(requests.sent);
  expect(shell.lines("profile_throughput.csv")).toHaveLength(2);
});

test("a full disk fails the run, but spoils no other result", async ({ skip }) => {
  skip(!existsSync("/dev/full"), "this system has no /dev/full");
  const shell = new Shell();
  const { status, stderr } = await shell.run("throughput", SHAPE, model, "-n", "3", "--records", "/dev/full");
  expect(status).toBe(1);
  expect(stderr.match(/Could not write --records \/dev\/full: no space/g)).toHaveLength(1);
  expect(stderr).toContain("Saved ./profile_throughput.csv and llmbench-results/");
  expect(shell.lines("profile_throughput.csv")).toHaveLength(2);
});

test("a trace is replayed at its times, and a later turn carries the earlier one", async () => {
  const shell = new Shell();
  const recordsOf = async (...args) => {
    await shell.run("throughput", ...args, tinyModel("llama3"), "--records", "run.jsonl");
    return recordsIn(shell);
  };
  const rows = ["03.0", "04.0", "05.5"].map((second) => `2023-11-16 18:17:${second},20,4`);
  writeFileSync(shell.path("trace.csv"), ["TIMESTAMP,ContextTokens,GeneratedTokens", ...rows].join("\n"));
  const replayed = await recordsOf("trace.csv", "--speed", "10");
  expect(replayed.map(({ dueMs }) => dueMs)).toEqual([0, 100, 250]);
  expect(replayed.every(({ dueMs, sentMs }) => sentMs >= dueMs)).toBe(true);
  const turns = await recordsOf("random:in=8,out=4", "--turns", "2", "-n", "1");
  expect(turns.map(({ inputTokens }) => inputTokens)).toEqual([8, 8 + 4 + 8]);
});

test("answers that end because their format is complete are no fault, and the result names the format", async () => {
  const shell = new Shell();
  const { status } = await shell.run("throughput", SHAPE, model, "-n", "4", "--regex", "[a-c]{2}", ...FILES);
  const result = shell.json("run.json");
  expect(status).toBe(0);
  expect(codesOf(result)).not.toContain("short-output");
  expect(recordsIn(shell).map(({ outputTokens }) => outputTokens <= 2)).toEqual(Array(4).fill(true));
  expect(result.settings.responseFormat).toEqual({ type: "regex", pattern: "[a-c]{2}" });
});
