import { existsSync, readdirSync, writeFileSync } from "node:fs";
import { Command } from "commander";
import { parse } from "csv-parse/sync";
import { expect, onTestFinished, test, vi } from "vitest";
import { waitUntilDrained } from "../../src/bench/run/sweep.ts";
import { optionsAtLoad, planSweep } from "../../src/bench/run/sweep-plan.ts";
import { splitSummary } from "../../src/bench/sweep/conclude.ts";
import { addSweepCommand } from "../../src/cli/sweep.ts";
import { startMock } from "../../src/mock/mock.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { Shell } from "./support.ts";

async function mock(options) {
  const server = await startMock({ ttftMs: 1, gapMs: 1, tokens: 2, ...options });
  onTestFinished(server.close);
  return ["--url", server.url, "--max-tokens", "2"];
}

const rowsOf = (shell) => parse(shell.lines("profile_sweep.csv").join("\n"), { columns: true });

function program() {
  const command = new Command().exitOverride().configureOutput({ writeErr() {} });
  addSweepCommand(command);
  return command;
}

function flagsOf(line) {
  const [command] = program().commands;
  command.parseOptions(line.split(" "));
  return command.opts();
}

test("each step makes a row, with prompts that the server has not seen", async () => {
  const prompts = [];
  const server = await mock({ onRequest: ({ method, body }) => method === "POST" && prompts.push(String(body)) });
  const shell = new Shell();
  writeFileSync(shell.path("prompts.txt"), "One\nTwo\nThree\n");
  const outputs = ["--json", "sweep.json", "--html", "sweep.html", "--records", "records"];
  const { status, stdout, stderr } = await shell.run(
    "sweep",
    ...server,
    "-c",
    "4,2",
    "--dataset",
    "prompts.txt",
    "--slo",
    "e2e:100s",
    ...outputs,
  );
  expect(status).toBe(0);
  expect(rowsOf(shell)).toMatchObject([
    { batch: "4", num_promts: "48", meets_slo: "true" },
    { batch: "2", num_promts: "40", meets_slo: "true" },
  ]);
  expect(new Set(prompts).size).toBe(1 + 48 + 40);
  const sweep = shell.json("sweep.json");
  expect(sweep).toMatchObject({
    kind: "sweep",
    best: 4,
    points: [{ load: 2, result: { settings: { concurrency: 2 } } }, { load: 4 }],
  });
  expect(stdout.replaceAll("\n", " ")).toContain(sweep.summary);
  expect(stderr).toContain("Sweeping concurrency over 4 and 2.");
  expect(stderr).toContain("Saved ./profile_sweep.csv, sweep.json, sweep.html and llmbench-results/");
  const kept = /llmbench-results\/.*/.exec(stderr)[0];
  expect(readdirSync(shell.path(kept))).toEqual(["concurrency-2.jsonl", "concurrency-4.jsonl", "sweep.json"]);
  for (const sentence of splitSummary(sweep)) expect(shell.lines("sweep.html").join()).toContain(sentence);
  expect(readdirSync(shell.path("records"))).toEqual(["concurrency-2.jsonl", "concurrency-4.jsonl"]);
  expect(shell.lines("records/concurrency-4.jsonl")).toHaveLength(48);

  const missed = await shell.run("sweep", ...server, "--rate", "500", "-n", "3", "--slo", "ttft:0.001", "--append");
  expect(missed.status).toBe(1);
  expect(rowsOf(shell).slice(2)).toMatchObject([
    { rate: "500", meets_slo: "false", misses: expect.stringContaining("TTFT p99 is") },
  ]);
});

test("a search backs off from a load that fails", async () => {
  // One request checks the server, and each point has eight: the 20th is in the third point.
  const server = await mock({ fault: "http-error", faultAfter: 19, faultCount: 1 });
  const shell = new Shell();
  const { status, stdout } = await shell.run("sweep", ...server, "-n", "8", "--slo", "e2e:100s");
  expect(status).toBe(0);
  expect(rowsOf(shell).map(({ batch }) => batch)).toEqual(["1", "2", "4", "3"]);
  expect(stdout).toMatch(
    /^Capacity is concurrency 3 \(not confirmed\)\.\n.*\nAt concurrency 4, 1 of 8 requests failed\./s,
  );
});

test("a server that has died ends the sweep, and is not taken for a busy one", async () => {
  const server = await mock({ fault: "http-error", faultAfter: 5 });
  const shell = new Shell();
  const { status, stderr } = await shell.run("sweep", ...server, "-c", "1,2,4", "-n", "4", "--json", "sweep.json");
  expect(status).toBe(1);
  expect(stderr).toContain("no longer answers even a lone request");
  expect(shell.json("sweep.json")).toMatchObject({
    interrupted: true,
    objective: null,
    best: null,
    points: [
      { load: 1, meets: null, misses: [] },
      { load: 2, meets: null, misses: ["4 of 4 requests failed"] },
    ],
  });
});

test("rows are saved as the sweep goes, and Ctrl-C keeps them", async () => {
  const server = await mock({ fault: "hang", faultAfter: 3 });
  const shell = new Shell();
  const { child, ended } = shell.start(["sweep", ...server, "-c", "1,2", "-n", "2", "--json", "sweep.json"]);
  await vi.waitUntil(() => existsSync(shell.path("profile_sweep.csv")), { timeout: 100_000 });
  child.kill("SIGINT");
  expect(await ended).toMatchObject({ status: 130, stdout: expect.stringContaining("The sweep stopped early.") });
  expect(rowsOf(shell)).toMatchObject([{ batch: "1" }]);
  expect(shell.json("sweep.json")).toMatchObject({ interrupted: true, points: [{ load: 1 }] });
});

test("a point waits until the server's metrics count no request", async () => {
  const open = [
    [2, 1],
    [0, 1],
    [1, 0],
  ];
  const readMetrics = async () => {
    const [running, waiting] = open.shift() ?? [0, 0];
    return `vllm:num_requests_running ${running}\nvllm:num_requests_waiting ${waiting}\n`;
  };
  const leftWhenDone = [];
  await waitUntilDrained(readMetrics, {
    beginWait: () => () => leftWhenDone.push(open.length),
    wasInterrupted: () => false,
  });
  expect(leftWhenDone).toEqual([0]);
});

test("in this process, a small file is gone round without a hit in the prefix cache", async () => {
  const shell = new Shell();
  writeFileSync(shell.path("prompts.txt"), `${"a long prompt that fills some blocks ".repeat(6)}\n`);
  const flags = ["-c", "1,4", "--max-tokens", "2", "--threads", "1", "--json", "sweep.json"];
  expect((await shell.run("sweep", "prompts.txt", tinyModel("llama3"), ...flags)).status).toBe(0);
  expect(shell.json("sweep.json").points.map(({ result }) => result)).toMatchObject([
    { requests: { completed: 36 }, tokens: { cached: 0 }, inFlight: { peak: 1 } },
    { requests: { completed: 48 }, tokens: { cached: 0 }, inFlight: { peak: 4 } },
  ]);
});

test("flags choose the axis and the loads", () => {
  expect(planSweep(flagsOf("--slo mlperf-70b-interactive"))).toMatchObject({
    axis: "rate",
    objective: { slo: { ttftMs: 450, tpotMs: 40 }, percentile: "p99" },
  });
  expect(planSweep(flagsOf("--slo mlperf-8b -c 2..9 --percentile 90"))).toMatchObject({
    axis: "concurrency",
    loads: { from: 2, to: 9 },
    objective: { slo: { ttftMs: 2000, tpotMs: 100 }, percentile: "p90" },
  });
  expect(planSweep(flagsOf("--slo ttft:1s --target-rate 50"))).toMatchObject({ axis: "rate", maxTimeS: 3600 });
  expect(planSweep(flagsOf("--slo mlperf-8b --duration 600")).maxTimeS).toBeUndefined();
  const at = (line, load) => optionsAtLoad(planSweep(flagsOf(line)), flagsOf(line), load);
  expect(at("--rate 0.5..8 -c 64", 4)).toMatchObject({ rate: 4, concurrency: 64 });
  expect(at("--stagger-each 0.01 --duration 5", 20)).toMatchObject({
    concurrency: 20,
    stagger: 0.2,
  });
});

test.each([
  ["-c 1,2", "Name one target"],
  ["shape model --url 127.0.0.1:1", "Name one target"],
  ["http://127.0.0.1:1", "sweep --url URL"],
  ["127.0.0.1:1", "sweep --url URL"],
  ["model --slo ttft.p95:500", "--slo ttft:500 --percentile p95"],
  ["--url 127.0.0.1:1 --threads 2", "--threads sets up an engine"],
  ["shape model --timeout 5", "--timeout is for a server"],
  ["model -c 1,x", '"x" is no step. It must be a whole number'],
  ["model -c 1,2,1", "a step twice"],
  ["model --rate 8..2", "must rise"],
  ["model --rate 1,2 -c 1,2", "moves one thing"],
  ["model -c 1,64 -n 10", "too few for 64 clients"],
  ["model --arrival constant", "Add --rate"],
  ["model --percentile p50", "Add --slo"],
  ["model --slo mlperf-8b --stagger 1", "no clients to stagger"],
  ["--url 127.0.0.1:1 --no-stream --slo ttft:5", "no TTFT or TPOT"],
])("bad usage is refused: %s", async (line, cause) => {
  await expect(program().parseAsync(["sweep", ...line.split(" ")], { from: "user" })).rejects.toThrow(cause);
});
