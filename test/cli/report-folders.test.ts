// `report` on results, sweeps and folders. It runs in this process, which is much quicker than the command line.
import { cpSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { runReport } from "../../src/cli/run/report.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { simulate } from "../bench/sweep-support.ts";

/** A copy of the files that a released version saved. */
function savedFolder() {
  const folder = scratchFolder();
  cpSync(packagePath("test/fixtures/format-1"), folder, { recursive: true });
  const path = (name) => join(folder, name);
  const read = (name) => readFileSync(path(name), "utf8");
  const printed = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"]) {
    const spy = vi.spyOn(process[name], "write").mockImplementation((text) => {
      printed[name] += text;
      return true;
    });
    onTestFinished(() => spy.mockRestore());
  }
  const report = async (names, flags = {}) => {
    await runReport(names.map(path), { json: path("out.json"), ...flags });
    return JSON.parse(read("out.json"));
  };
  return { path, read, printed, report };
}

test("a folder gives each run once, and names the files that are not runs", async () => {
  const { path, read, printed, report } = savedFolder();
  mkdirSync(path("deeper"));
  cpSync(path("stress.jsonl"), path("deeper/copy.jsonl"));
  symlinkSync(path("."), path("deeper/loop"));
  writeFileSync(path("package.json"), '{"name": "mine"}');
  writeFileSync(path("prompts.jsonl"), '{"prompt": "Hello"}\n');
  writeFileSync(path("cut.json"), read("stress.json").slice(0, 500));

  const first = await report(["."], { html: path("out.html"), markdown: path("out.md") });
  // Two single runs, a sweep of 3 points, and two results of 4 runs.
  expect(new Set(first.runs.map(({ run }) => run.id)).size).toBe(13);
  expect(first.runs).toHaveLength(13);
  expect(first.workloads).toHaveLength(2);
  expect(first.objective).toEqual(JSON.parse(read("sweep.json")).objective);
  for (const name of ["README.md", "loop", "package.json", "prompts.jsonl", "cut.json"])
    expect(printed.stderr).toContain(name);
  expect(printed.stderr).not.toContain("given twice");
  for (const output of [printed.stdout, read("out.html"), read("out.md")])
    expect(output).toContain(first.workloads[0].answer);

  cpSync(path("out.json"), path("earlier.json"));
  expect((await report(["."])).workloads).toEqual(first.workloads);
  const failure = { server: "dead", workload: "w", load: "l", reason: "It exited." };
  writeFileSync(path("earlier.json"), JSON.stringify({ ...first, failures: [failure, failure] }));
  expect(await report(["earlier.json", "earlier.json"])).toMatchObject({
    workloads: first.workloads,
    failures: [failure, failure],
  });
});

test("a result is kept in place of its records where those were cut off", async () => {
  const { path, read, report } = savedFolder();
  writeFileSync(path("stress.jsonl"), read("stress.jsonl").split("\n").slice(0, 5).join("\n"));
  const { runs } = await report(["stress.jsonl", "stress.json"]);
  expect(runs).toMatchObject([{ verdict: "valid", requests: { sent: 12 } }]);
});

test.each(["stress", "baseline"])("the result %s.json alone is shown as its run was", async (name) => {
  const { path, read, printed, report } = savedFolder();
  expect(await report([`${name}.json`], { html: path("out.html"), markdown: path("out.md") })).toMatchObject(
    JSON.parse(read(`${name}.json`)),
  );
  expect(printed.stdout).toMatch(/^Label +127\.0\.0\.1:\d+$/m);
  expect(read("out.md")).toMatch(/^### llmbench: 127.*\| TTFT \|.*Verdict: \*\*valid\*\*/s);
  expect(read("out.html")).toContain("TTFT, median");
});

test("a sweep is summarized alone, or ranked again under another SLO and a price", async () => {
  const { path, read, report } = savedFolder();
  await runReport([path("sweep.json")], { markdown: path("out.md") });
  expect(read("out.md")).toMatch(/\| Concurrency \|.*\n\| 4 \| 8 \| 29\.9 \| 239 \|/s);

  const { workloads, runs } = await report(["sweep.json"], {
    slo: { ttftMs: 61 },
    pricePerHour: new Map([[undefined, 3.6]]),
  });
  expect(workloads[0].settings[workloads[0].best]).toMatchObject({
    load: "concurrency 1",
    costPerMillionTokens: expect.closeTo(1000 / 60.3752),
  });
  expect(runs.map(({ goodput }) => goodput)).toEqual([null, null, null]);
});

test("a sweep's point does not win above the sweep's answer under its SLO, or where a queue built", async () => {
  const { path, read, report } = savedFolder();
  writeFileSync(path("sweep.json"), JSON.stringify({ ...JSON.parse(read("sweep.json")), best: 2 }));
  expect((await report(["sweep.json"])).workloads[0].answer).toContain("at concurrency 2 ");
  expect((await report(["sweep.json"], { slo: { e2eMs: 999 } })).workloads[0].answer).toContain("at concurrency 4 ");

  const sweep = JSON.parse(read("sweep.json"));
  sweep.points[2].counts = { overloaded: true };
  writeFileSync(path("sweep.json"), JSON.stringify(sweep));
  expect((await report(["sweep.json"], { slo: { e2eMs: 999 } })).workloads[0].answer).toContain("at concurrency 2 ");
});

test("a run whose records show a growing queue does not win, though it ended within the SLO", async () => {
  const { path, report } = savedFolder();
  // Four slots serve 40 a second.
  for (const perS of [20, 60]) {
    const records = simulate("rate", perS, 200, { slots: 4 });
    const run = { ...records[0].run, id: `${perS}`, load: { kind: "rate", perS, burstiness: null } };
    writeFileSync(path(`${perS}.jsonl`), records.map((each) => `${JSON.stringify({ ...each, run })}\n`).join(""));
  }
  const [{ settings, best }] = (await report(["20.jsonl", "60.jsonl"], { slo: { ttftMs: 60_000 } })).workloads;
  expect(settings[best].level).toBe(20);
  expect(settings[1].misses).toEqual([expect.stringContaining("a queue builds")]);
});

test("a folder with no run, and a named file that is no result, are refused", async () => {
  const { path, report } = savedFolder();
  mkdirSync(path("empty"));
  writeFileSync(path("package.json"), '{"name": "mine"}');
  writeFileSync(path("blank.jsonl"), "");
  writeFileSync(path("cut.jsonl"), '{"v":1,"run":{"id"');
  for (const name of ["empty", "blank.jsonl", "cut.jsonl"])
    await expect(report([name])).rejects.toThrow("There is no result or whole record in");
  await expect(report(["package.json", "stress.json"])).rejects.toThrow("package.json is not a result of llmbench");
});
