// `npx tsx benchmarks/gate-real.ts`: how often the regression gate is right, on real runs of real servers.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Command } from "commander";
import { mean, sampleStandardDeviation } from "simple-statistics";
import { compareRuns } from "../src/bench/compare/compare.ts";
import { type Runs, readRuns } from "../src/bench/compare/runs.ts";
import { percent } from "../src/bench/words.ts";
import { integer } from "../src/cli/flags/values.ts";
import { packagePath } from "../src/paths.ts";
import { spawnServer } from "./serve/server-process.ts";

const WORKLOAD = "--dataset random:in=16,out=12 -c 2 -n 4".split(" ");

const { model, runs, slower, keep } = new Command("npx tsx benchmarks/gate-real.ts")
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--runs <n>", "a side", integer(2), 50)
  .option("--slower <flags>", "engine flags for the candidate; without them it is the same as the baseline")
  .option("--keep <folder>", "where to keep the runs")
  .parse()
  .opts<{ model: string; runs: number; slower?: string; keep?: string }>();

async function measureInTurns(folder: string): Promise<void> {
  const servers = [await spawnServer(model, []), await spawnServer(model, slower?.split(" ") ?? [])];
  const urls = servers.map(({ url }) => url);
  const args = ["compare", ...urls, ...WORKLOAD, "--runs", `${runs}`, "--save", folder, "--log-level", "warning"];
  await once(spawn(process.execPath, [packagePath("bin/llmbench.js"), ...args], { stdio: "inherit" }), "close");
  await Promise.all(servers.map((server) => server.stop()));
}

/** Cuts the long comparison into short ones that share no run. */
function tally(baseline: Runs, candidate: Runs, size: number): string {
  const counts = { pass: 0, inconclusive: 0, regression: 0 };
  for (let first = 0; first + size <= runs; first += size) {
    const part = (side: Runs) => ({ ...side, runs: side.runs.slice(first, first + size) });
    counts[compareRuns(part(baseline), part(candidate), { threshold: 0.05 }).decision]++;
  }
  return `${size} runs a side: ${JSON.stringify(counts)}`;
}

const folder = keep ?? mkdtempSync(join(tmpdir(), "llmbench-"));
try {
  await measureInTurns(folder);
  const [baseline, candidate] = [readRuns(join(folder, "baseline")), readRuns(join(folder, "candidate"))];
  for (const { label, baseline: measured } of compareRuns(baseline, candidate, { threshold: 0.05 }).figures) {
    console.log(`Noise in ${label}: ${percent(sampleStandardDeviation(measured.runs) / mean(measured.runs))}`);
  }
  for (const size of [5, 10]) console.log(tally(baseline, candidate, size));
} finally {
  if (keep === undefined) rmSync(folder, { recursive: true });
}
