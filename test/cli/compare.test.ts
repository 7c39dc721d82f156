import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { Command } from "commander";
import { expect, onTestFinished, test, vi } from "vitest";
import { addCompareCommand } from "../../src/cli/compare.ts";
import { addGateFlags } from "../../src/cli/flags/gate.ts";
import { startMock } from "../../src/mock/mock.ts";
import { result, results } from "../bench/compare/support.ts";
import { Shell } from "./support.ts";

function shellWith(files) {
  const shell = new Shell();
  for (const [name, runs] of Object.entries(files))
    writeFileSync(shell.path(name), JSON.stringify({ ...result(), runs }));
  return shell;
}

async function mock(options) {
  const server = await startMock({ ttftMs: 1, gapMs: 1, ...options });
  onTestFinished(server.close);
  return server.url;
}

const URLS = ["http://127.0.0.1:1", "http://127.0.0.1:2"];
const quiet = () => new Command().exitOverride().configureOutput({ writeErr() {} });

function gateFlags(...args) {
  const command = quiet();
  addGateFlags(command);
  return command.parse(args, { from: "user" }).opts();
}

test("the exit status is the decision, and a job chooses what inconclusive means", async () => {
  const shell = shellWith({
    a: results(),
    same: results(),
    slow: results({ ttft: 120 }),
    near: results({ ttft: 105 }),
    short: results({ tokens: { input: 5000, output: 5000 } }),
  });
  const statusOf = async (...args) => (await shell.run("compare", "a", ...args)).status;
  const statuses = await Promise.all([
    statusOf("same"),
    statusOf("slow", "--inconclusive", "pass"),
    statusOf("a"),
    statusOf("near"),
    statusOf("near", "--inconclusive", "fail"),
    statusOf("near", "--inconclusive", "pass"),
    statusOf("short", "--inconclusive", "pass"),
  ]);
  expect(statuses).toEqual([0, 1, 2, 3, 1, 0, 3]);
});

test("every output is saved, and none over an input", async () => {
  const shell = shellWith({ a: results(), b: results({ ttft: 120 }) });
  const outputs = ["json", "html", "junit", "vllm-json", "benchmark-action"].flatMap((name) => [`--${name}`, name]);
  const { status, stdout, stderr } = await shell.run(
    "compare",
    "a",
    "b",
    "--threshold",
    "25%",
    "--markdown",
    "-",
    ...outputs,
  );
  expect(status).toBe(0);
  expect(stdout).toMatch(/^### llmbench: pass\n/);
  expect(stderr).toContain("Pass: no metric is more than 25% worse.");
  expect(shell.json("json")).toMatchObject({ kind: "comparison", threshold: 0.25, candidate: { name: "b", runs: 5 } });
  expect(readFileSync(shell.path("junit"), "utf8")).toContain('tests="3" failures="0"');
  expect(readFileSync(shell.path("html"), "utf8")).toContain("no metric is more than 25% worse");
  expect(shell.json("vllm-json").median_ttft_ms).toBe(120);
  expect(shell.json("benchmark-action")[1].value).toBe(120);
  expect(await shell.run("compare", "a", "b", "--json", "./b")).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("is the same file as the result b"),
  });
});

test("one result is checked against limits alone", async () => {
  const { status, stdout } = await shellWith({ a: [result()] }).run("compare", "a", "--limit", "ttft:0.3s");
  expect([status, stdout.trim().split("\n").at(-1)]).toEqual([
    1,
    "Limit broken: TTFT p99 is 400 ms, over its limit of 300 ms.",
  ]);
});

test("the gate's flags take what people write, and refuse what is ambiguous", () => {
  expect(["5", "5%", "0.5%", "0"].map((text) => gateFlags("--threshold", text).threshold)).toEqual([
    0.05, 0.05, 0.005, 0,
  ]);
  expect(() => gateFlags("--threshold", "0.05")).toThrow("It could mean 0.05% or 5%.");
  for (const text of ["-5", "100", "five", ""]) expect(() => gateFlags("--threshold", text)).toThrow("like 5 or 5%");

  const { metrics } = gateFlags("--metrics", "RPS, ttft,p99_e2el", "--metrics", "median_ttft,total-throughput");
  expect(metrics.map(({ name }) => name)).toEqual(["rps", "ttft.p50", "e2e.p99", "total-throughput"]);
  const { limit } = gateFlags("--limit", "ttft.p90 < 500 ms, e2e:2s throughput>=10", "--limit", "mlperf-70b");
  expect(limit.map(({ metric, value }) => `${metric.name} ${value}`).join()).toBe(
    "ttft.p90 500,e2e.p99 2000,throughput 10,ttft.p99 2000,tpot.p99 200",
  );
  expect(() => gateFlags("--metrics", "ttft.p42")).toThrow("Each must be throughput");
  expect(() => gateFlags("--limit", "throughput<10")).toThrow("goes the other way");
  expect(() => gateFlags("--limit", "ttft:1,ttft.p99:2")).toThrow("limits ttft.p99 twice");
  for (const text of ["rps:5ms", "ttft", "ttft:0"]) expect(() => gateFlags("--limit", text)).toThrow("limits above 0");
});

test.each([
  [["a"], "The candidate is missing"],
  [["a", "http://127.0.0.1:1"], "Give two servers, or two saved results"],
  [["a", "127.0.0.1:1"], "Give two servers, or two saved results"],
  [["a1.json", "a2.json", "b1.json", "b2.json"], "4 were given. Put each side's results in a folder"],
  [["a", "b", "--runs", "5"], "--runs is for comparing two servers"],
  [["a", "b", "--no-stream"], "--no-stream is for comparing two servers"],
  [["a", "--limit", "ttft:1", "--threshold", "5"], "--threshold needs both"],
  [[], "Name the sides"],
  [["a", "b", "--max-time", "1m"], "--max-time is for comparing two servers"],
  [["serve m --port 1", "serve m --port 2"], "must say where its port goes"],
  [[...URLS, "--max-time", "1m", "--runs", "5"], "--runs can't go with --max-time"],
  [[...URLS, "--max-time", "1m", "--rate", "5"], "--rate needs whole runs"],
  [[...URLS, "--max-time", "1m", "--metrics", "ttft.p99"], "Bound ttft.p99 with --limit"],
  [[...URLS, "--threads", "2"], "--threads sets up an engine in this process"],
  [[...URLS, "--engine", "m"], "Drop --engine to compare servers"],
  [["--engine", "m", "--no-stream"], "--no-stream is for a server"],
  [["--engine", "m", "--inputs-per-request", "2"], "--inputs-per-request is for a server"],
  [["--engine", "m", "--candidate-flags", "-c 4"], "--candidate-flags takes engine flags"],
  [["absent", "--engine", "m"], "There is no build of llmbench in absent"],
  [["absent.json", "b"], "Can't read absent.json: there is no such file"],
])("bad usage is refused: %j", async (args, cause) => {
  const program = quiet();
  addCompareCommand(program);
  await expect(program.parseAsync(["compare", ...args], { from: "user" })).rejects.toThrow(cause);
});

const SMALL = ["-c", "1", "-n", "1", "--max-tokens", "2"];

test("two servers take turns as ABBA, and their saved runs give the same comparison", async () => {
  let order = "";
  const urls = await Promise.all(
    ["A", "B"].map((name) =>
      mock({
        models: [name],
        onRequest({ method }) {
          if (method === "POST") order += name;
        },
      }),
    ),
  );
  const shell = new Shell();
  const models = ["--model", "A", "--candidate-model", "B"];
  await shell.run("compare", ...urls, ...SMALL, ...models, "--runs", "3", "--save", "runs", "--json", "live.json");
  // Each is checked first.
  expect(order).toMatch(/^A+B+ABBAAB$/);
  await shell.run("compare", "runs/baseline", "runs/candidate", "--json", "saved.json");
  const [live, saved] = [shell.json("live.json"), shell.json("saved.json")];
  expect(live).toMatchObject({ interleaved: true, candidate: { name: `${urls[1]}/`, runs: 3 } });
  expect(saved).toMatchObject({ interleaved: true, figures: live.figures });
});

test("a failing candidate ends the turns at once, with exit 1", async () => {
  const shell = new Shell();
  const urls = [await mock(), await mock({ fault: "http-error", faultAfter: 1 })];
  const { status, stderr } = await shell.run("compare", ...urls, ...SMALL, "--save", "runs");
  expect(status).toBe(1);
  expect(stderr).toMatch(/run 1 of the candidate: the run is invalid.*\n.*errors:/);
  expect(readdirSync(shell.path("runs/baseline"))).toEqual(["1.json"]);
});

test("Ctrl-C compares the pairs that finished", async () => {
  const shell = new Shell();
  // The check and one run pass, and the second run hangs.
  const urls = [await mock({ fault: "hang", faultAfter: 2 }), await mock()];
  const { child, ended } = shell.start(["compare", ...urls, ...SMALL, "--save", "runs", "--json", "out.json"]);
  await vi.waitUntil(() => existsSync(shell.path("runs/candidate/2.json")), { timeout: 100_000 });
  child.kill("SIGINT");
  expect((await ended).status).toBe(130);
  expect(shell.json("out.json")).toMatchObject({ baseline: { runs: 1 }, candidate: { runs: 1 } });
});
