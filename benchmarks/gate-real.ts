// `npx tsx benchmarks/gate-real.ts`: how often `compare --max-time` is right about the real engine. In each trial it
// starts two new servers: the same model twice, or the model and a copy of it that does a tenth more work.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Command } from "commander";
import { join as joinWords, split } from "shlex";
import { median } from "simple-statistics";
import type { Comparison } from "../src/bench/compare/types.ts";
import { formatChange } from "../src/bench/compare/wording.ts";
import { grouped } from "../src/bench/words.ts";
import { integer } from "../src/cli/flags/values.ts";
import { openModel } from "../src/engine/models/open.ts";
import { packagePath } from "../src/paths.ts";
import { writeLargerModel } from "./larger-model.ts";

const MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const CLI = packagePath("bin/llmbench.js");

const options = new Command("npx tsx benchmarks/gate-real.ts")
  .option("--trials <n>", "of each kind", integer(1), 10)
  .option("--max-time <duration>", "of each trial", "3m")
  .option("--workload <flags>", "for compare", "--dataset random:in=16,out=6 -c 1 -n 1")
  .option("--serve-flags <flags>", "for both servers", "")
  .option("--keep <folder>", "where to keep each trial's results and records")
  .parse()
  .opts<{ trials: number; maxTime: string; workload: string; serveFlags: string; keep?: string }>();

const scratch = mkdtempSync(join(tmpdir(), "llmbench-"));
process.once("exit", () => rmSync(scratch, { recursive: true }));

function serve(model: string): string {
  return `${joinWords([process.execPath, CLI, "serve", model])} --port {port} --model-name m ${options.serveFlags}`;
}

async function runTrial(baseline: string, candidate: string): Promise<Comparison> {
  const json = join(scratch, "comparison.json");
  rmSync(json, { force: true });
  const flags = ["--max-time", options.maxTime, "--threshold", "5", "--temperature", "0", ...split(options.workload)];
  const outputs = ["--json", json, "--results-dir", options.keep ?? scratch, "--log-level", "warning"];
  const args = [CLI, "compare", serve(baseline), serve(candidate), ...flags, ...outputs];
  await once(spawn(process.execPath, args, { stdio: ["ignore", "ignore", "inherit"] }), "close");
  return JSON.parse(readFileSync(json, "utf8"));
}

const model = await openModel(MODEL, {});
await model.fetchCheckpoint();
const original = model.tokenizerFolder as string;
const larger = join(scratch, "larger");
writeLargerModel(original, larger);

const kinds = [
  { name: "Identical", candidate: original, ends: [] as Comparison[] },
  { name: "10% more work", candidate: larger, ends: [] as Comparison[] },
];
const secondsOf = ({ slices }: Comparison) => slices?.elapsedS as number;
for (let trial = 1; trial <= options.trials; trial++) {
  for (const { name, candidate, ends } of kinds) {
    const end = await runTrial(original, candidate);
    ends.push(end);
    const changes = end.figures.map(({ label, change }) => `${label} ${formatChange(change)}`).join(", ");
    console.error(
      `${name}, trial ${trial}: ${end.decision} in ${grouped(secondsOf(end))} s. ${changes}. ${end.unfair.join(" ")}`,
    );
  }
}

console.log(
  "| Candidate | Pass | Regression | Inconclusive | Called faster | Median time | Longest | Median change in throughput |",
);
console.log(`|${" --- |".repeat(8)}`);
for (const { name, ends } of kinds) {
  const times = ends.map(secondsOf);
  const cells = [
    ...["pass", "regression", "inconclusive"].map((word) => ends.filter(({ decision }) => decision === word).length),
    ends.filter(({ figures }) => figures.some(({ faster }) => faster)).length,
    ...[median(times), Math.max(...times)].map((seconds) => `${grouped(seconds)} s`),
    formatChange(median(ends.map(({ figures }) => figures[0]?.change as number))),
  ];
  console.log(`| ${name} | ${cells.join(" | ")} |`);
}
