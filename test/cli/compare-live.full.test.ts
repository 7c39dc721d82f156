// `compare` on real processes: servers that it starts, and builds of the engine.
import { cpSync, readdirSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { join as joinWords } from "shlex";
import { expect, onTestFinished, test, vi } from "vitest";
import { startMock } from "../../src/mock/mock.ts";
import { packagePath } from "../../src/paths.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { BIN, SAMPLE, Shell } from "./support.ts";

const mockCommand = (flags) => `${joinWords([process.execPath, BIN])} mock --port {port} --ttft 20 ${flags}`;
const SMALL = ["-c", "2", "--max-tokens", "4", "--results-dir", "kept"];
const keptFile = (shell, name = "") => join("kept", readdirSync(shell.path("kept"))[0], name);

function copyBuild(folder) {
  for (const name of ["bin", "dist", "native", "src", "package.json"])
    cpSync(packagePath(name), join(folder, name), { recursive: true });
  symlinkSync(packagePath("node_modules"), join(folder, "node_modules"));
}

test("it starts both servers, catches the slower, stops them, and keeps a few files that report reads", async () => {
  const shell = new Shell();
  const sides = [mockCommand("--gap 10"), `SOME_TOKEN=a-secret-value ${mockCommand("--gap 20")}`];
  const { status, stdout, stderr } = await shell.run(
    "compare",
    ...sides,
    ...SMALL,
    "--max-time",
    "3m",
    "--workers",
    "2",
  );
  expect([status, stderr]).toEqual([1, expect.not.stringContaining("Warning")]);
  expect(stdout).toMatch(/^Regression: /m);
  const files = readdirSync(shell.path(keptFile(shell)), { recursive: true }).filter((name) => name.includes("."));
  const ofSide = (side) => [`${side}.jsonl`, `${side}.log`, `${side}/1.json`];
  expect(files.sort()).toEqual([...ofSide("baseline"), ...ofSide("candidate"), "comparison.json"]);
  for (const name of files) expect(shell.lines(keptFile(shell, name)).join()).not.toContain("a-secret-value");

  const result = shell.json(keptFile(shell, "candidate/1.json"));
  await expect(fetch(result.settings.url)).rejects.toThrow();
  await shell.run("report", keptFile(shell, "candidate.jsonl"), "--json", "again.json");
  expect(shell.json("again.json")).toMatchObject({
    interrupted: false,
    requests: result.requests,
    tpotMs: result.tpotMs,
  });
  expect(shell.json("again.json").outputTokensPerS).toBeCloseTo(result.outputTokensPerS, 3);
});

test("a file's prompts are never sent twice, even to one server that is both sides", async () => {
  const bodies = [];
  const mock = await startMock({
    ttftMs: 1,
    gapMs: 1,
    onRequest: ({ method, body }) => method === "POST" && bodies.push(String(body)),
  });
  onTestFinished(mock.close);
  await new Shell().run(
    "compare",
    mock.url,
    mock.url,
    ...SMALL,
    "--dataset",
    SAMPLE,
    "--warmup",
    "1",
    "--max-time",
    "5s",
  );
  expect(bodies.length).toBeGreaterThan(20);
  expect(new Set(bodies).size).toBe(bodies.length);
});

test("a server that does not start, or that dies, is explained by its log", async () => {
  const shell = new Shell();
  const refused = await shell.run(
    "compare",
    mockCommand(""),
    mockCommand("--no-such-flag"),
    "--no-save",
    "--max-time",
    "1m",
  );
  expect(refused).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(/The candidate, .*status 2.*unknown option/s),
  });
  const dying = mockCommand("").replace(
    " ",
    ` --import "data:text/javascript,process.on('SIGUSR2', () => process.exit(7)); console.log('pid', process.pid)" `,
  );
  const { ended } = shell.start(["compare", mockCommand(""), dying, ...SMALL, "--max-time", "3m", "--threshold", "0"]);
  await vi.waitUntil(
    () => readdirSync(shell.folder, { recursive: true }).some((name) => name.endsWith("candidate.jsonl")),
    { timeout: 100_000 },
  );
  process.kill(Number(/pid (\d+)/.exec(shell.lines(keptFile(shell, "candidate.log")).join())[1]), "SIGUSR2");
  expect(await ended).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(/run is invalid.*exited with status 7/s),
  });
});

test("two builds of the engine, each with its own flags, in slices or in whole runs", async () => {
  const shell = new Shell();
  copyBuild(shell.path("other"));
  const engine = ["--engine", tinyModel("llama3"), "--dataset", "random:in=64,out=4", "-c", "2", "--threads", "1"];
  const slower = ["--candidate-flags", "--num-tokens-per-iter 1", "--metrics", "ttft"];
  const { status } = await shell.run(
    "compare",
    "other",
    ...engine,
    ...slower,
    "--max-time",
    "3m",
    "--json",
    "out.json",
  );
  expect(shell.json("out.json")).toMatchObject({
    decision: "regression",
    baseline: { name: expect.stringMatching(/on the build in other$/) },
    notes: expect.arrayContaining([expect.stringContaining("numTokensPerIter is not set against 1")]),
  });
  expect(status).toBe(1);
  await shell.run("compare", ...engine, ...slower, "--runs", "2", "--json", "runs.json");
  expect(shell.json("runs.json")).toMatchObject({ interleaved: true, candidate: { runs: 2 } });

  // The baseline's engine really is the other build's.
  cpSync(shell.path("other/dist/errors.js"), shell.path("other/dist/engine/loader.js"));
  const broken = await shell.run("compare", "other", ...engine, "--max-time", "1m");
  expect(broken).toMatchObject({ status: 2, stderr: expect.stringMatching(/The baseline, .*can't be loaded/) });
});
