// biome-ignore-all lint/suspicious/noTemplateCurlyInString: ${NAME} is the file's own syntax.
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse } from "csv-parse/sync";
import { expect, test } from "vitest";
import { BIN, Shell } from "./support.ts";

const KEY = "sk-very/secret+123";

test("run measures what it can, fails only a broken server's runs, leaks no secret, and resumes", async () => {
  const shell = new Shell({ THE_KEY: KEY, TENANT: "private-model" });
  mkdirSync(shell.path("team"));
  writeFileSync(shell.path("team/prompts.jsonl"), '{"prompt":"one"}\n{"prompt":"two"}\n');
  const write = (slo: string) =>
    writeFileSync(
      shell.path("team/trial.yaml"),
      `
slo: ${slo}
price-per-hour: 2
servers:
  - label: broken
    command: [sh, -c, 'echo "bad key $0" >&2; exit 3', "\${THE_KEY}", "{port}"]
  - label: mock
    command: [${process.execPath}, ${BIN}, mock, --port, "{port}", --api-key, "\${THE_KEY}", --model-name, "\${TENANT}"]
    api-key: \${THE_KEY}
workloads:
  - { dataset: prompts.jsonl, max-tokens: 4 }
loads:
  - { concurrency: 2 }`,
    );

  write("ttft:1h");
  const first = await shell.run("run", "team/trial.yaml", "--csv", "a.csv", "--json", "a.json", "--html", "a.html");
  expect(first.status, first.stderr).toBe(1);
  const { failures, runs, servers } = shell.json("a.json");
  expect(failures).toMatchObject([
    { server: "broken", reason: expect.stringMatching(/status 3.*bad key \[hidden\]$/s) },
  ]);
  expect(runs).toMatchObject([{ requests: { completed: 2 }, tokens: { output: 8 }, settings: { label: "mock" } }]);
  expect(servers).toMatchObject([{ name: "mock", pricePerHour: 2 }]);
  expect(parse(readFileSync(shell.path("a.csv")), { columns: true })).toMatchObject([
    { server: "mock", workload: "prompts.jsonl", load: "concurrency 2" },
    { server: "broken", verdict: "failed" },
  ]);
  expect(existsSync(shell.path("llmbench-results/trial/.lock"))).toBe(false);

  // A new SLO judges the kept run again, without its server.
  write("ttft:1ms");
  const second = await shell.run("run", "team/trial.yaml", "--json", "b.json");
  expect(second.stderr).toMatch(/Kept 1 of 2 runs.*Starting broken/s);
  expect(second.stderr).not.toContain("Starting mock");
  expect(shell.json("b.json")).toMatchObject({ runs: [{ run: { id: runs[0].run.id } }], workloads: [{ best: null }] });

  const files = readdirSync(shell.folder, { recursive: true, encoding: "utf8" })
    .map((name) => join(shell.folder, name))
    .filter((path) => statSync(path).isFile());
  expect(files.filter((path) => path.endsWith(".log"))).toHaveLength(3);
  const everything = [first, second].flatMap(Object.values).join() + files.map((path) => readFileSync(path)).join();
  expect(everything).not.toMatch(/very.secret|private-model/);
});
