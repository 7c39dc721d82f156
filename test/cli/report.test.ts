import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { mockServer } from "../mock/support.ts";
import { Shell } from "./support.ts";

const SAVED = packagePath("test/fixtures/format-1/throughput");

test("gives the very results that the runs gave, under their own settings or new ones", async () => {
  const shell = new Shell();
  const { url } = await mockServer({ ttftMs: 5, gapMs: 1, fault: "http-error", faultAfter: 3, faultEvery: 5 });
  const files = (name) => ["csv", "json", "html"].flatMap((kind) => [`--${kind}`, `${name}.${kind}`]);
  const load = [
    "-c",
    "3",
    "-n",
    "10",
    "--max-tokens",
    "8",
    "--runs",
    "2",
    "--slo",
    "ttft:60s",
    "--max-error-rate",
    "0.5",
  ];
  const live = await shell.run("stress", "--url", url, ...load, "--records", "run.jsonl", ...files("live"));
  const again = await shell.run("report", "run.jsonl", ...files("again"));

  expect([live.status, again.status, again.stderr.match(/warning.*/)]).toEqual([0, 0, null]);
  expect(shell.lines("run.jsonl")).toHaveLength(20);
  expect(shell.lines("again.csv")).toEqual(shell.lines("live.csv"));
  expect(shell.json("again.json")).toMatchObject(shell.json("live.json"));
  expect(again.stdout.replace(/\nAs defined by.*\n(.+\n)+/g, "")).toBe(live.stdout);
  expect(again.stdout).toMatch(/llmbench +vLLM +AIPerf +GuideLLM +lmdeploy/);
  for (const name of ["live.html", "again.html"]) expect(readFileSync(shell.path(name), "utf8")).toContain("http-");

  const stricter = await shell.run("report", ".", "--max-error-rate", "0", "--slo", "ttft:0.001", "--json", "-");
  expect(stricter.status).toBe(1);
  expect(JSON.parse(stricter.stdout)).toMatchObject({ verdict: "invalid", goodput: { share: 0 } });
});

test("records of a run that was killed report with a warning, which --strict fails", async () => {
  const shell = new Shell();
  const { url } = await mockServer({ ttftMs: 20, gapMs: 1 });
  const load = ["-c", "2", "--duration", "100", "--max-tokens", "4"];
  const { child, ended } = shell.start(["stress", "--url", url, ...load, "--records", "run.jsonl"]);
  await expect.poll(() => shell.lines("run.jsonl").length, { timeout: 100_000 }).toBeGreaterThan(2);
  child.kill("SIGKILL");
  await ended;

  const { status, stdout, stderr } = await shell.run("report", "run.jsonl");
  expect(status).toBe(0);
  expect(stderr).toMatch(/warning: The run in run\.jsonl is cut off after \d+ requests/);
  expect(stdout).toMatch(/Model +mock[\s\S]*Verdict +suspect/);
  expect(existsSync(shell.path("profile_stress.csv"))).toBe(false);
  expect((await shell.run("report", "run.jsonl", "--strict")).status).toBe(1);
});

test.each([
  [["absent.jsonl"], "Can't read absent.jsonl: there is no such file."],
  [["own.jsonl", "--html", "own.jsonl"], "is the same file as the records in own.jsonl"],
  [["own.jsonl", "--append"], "--append needs --csv"],
  [["own.jsonl", "--price-per-hour", "a=1"], 'names "a", but no run has that label'],
  [["sweep.json", "--html", "a.html"], "sweep.json lacks part of a sweep"],
])("report %j is refused", async (args, message) => {
  const shell = new Shell();
  writeFileSync(shell.path("own.jsonl"), readFileSync(`${SAVED}.jsonl`));
  writeFileSync(shell.path("sweep.json"), '{"schema": 1, "kind": "sweep"}');
  expect(await shell.run("report", ...args)).toEqual({
    status: 2,
    stdout: "",
    stderr: expect.stringContaining(message),
  });
});
