// Sweeps mocks that saturate at 19.5 requests/s for a p99 TTFT of 1 s, and then tests each answer in a long run with
// other arrivals. The mocks only wait on timers, so all the trials run at once.
// Usage: npm run build && tsx benchmarks/capacity-mock.ts [--trials 10] [--seed 1000] [--check SECONDS]
import { execFile } from "node:child_process";
import { parseArgs, promisify } from "node:util";
import type { Report } from "../src/bench/report/report.ts";
import type { Sweep } from "../src/bench/sweep/types.ts";
import { textTable } from "../src/bench/text-table.ts";
import { groupedOrDash } from "../src/bench/words.ts";
import { forkMock } from "../src/mock/process.ts";
import { packagePath } from "../src/paths.ts";

/** An answer of four tokens holds a slot for 410 ms. */
const MOCK = { slots: 8, ttftMs: 50, gapMs: 120 };
const LIMIT_MS = 1000;
/** Of the same queue in virtual time: the first row of benchmarks/capacity.ts. */
const TRUE_LIMIT = 17.4;

const text = { type: "string" } as const;
const { values } = parseArgs({ options: { trials: text, seed: text, check: text } });
const { trials = "10", seed: firstSeed = "1000", check = "300" } = values;

async function llmbench<Result>(line: string): Promise<Result> {
  const flags = "--dataset random:in=16,out=4 --no-save --csv /dev/null --json -";
  const args = [packagePath("bin/llmbench.js"), ...`${line} ${flags}`.split(" ")];
  const { stdout } = await promisify(execFile)(process.execPath, args, { maxBuffer: 2 ** 28 });
  return JSON.parse(stdout);
}

async function runTrial(seed: number) {
  const { url, close } = await forkMock(MOCK);
  try {
    const startedMs = performance.now();
    const { capacity } = await llmbench<Sweep>(`sweep --url ${url} --rate 1..64 --slo ttft:${LIMIT_MS} --seed ${seed}`);
    const minutes = (performance.now() - startedMs) / 60_000;
    if (!capacity) throw new Error(`The sweep with seed ${seed} gave no answer.`);
    const long = await llmbench<Report>(
      `stress --url ${url} --rate ${capacity.load} --duration ${check} --seed ${seed + 99}`,
    );
    return { seed, ...capacity, minutes, p99Ms: long.ttftMs?.p99 ?? Number.POSITIVE_INFINITY };
  } finally {
    await close();
  }
}

const results = await Promise.all(
  Array.from({ length: Number(trials) }, (_, trial) => runTrial(100 * (Number(firstSeed) + trial))),
);
const rows = results.map(({ seed, load, confirmed, saturation, minutes, p99Ms }) => [
  `${seed}`,
  `${load}`,
  confirmed ? "yes" : "no",
  ...[saturation.rate, minutes, p99Ms].map((value) => groupedOrDash(value)),
]);
console.log(textTable([["Seed", "Answer", "Confirmed", "Saturation", "Minutes", `p99 ms over ${check} s`], ...rows]));
const held = results.filter(({ p99Ms }) => p99Ms <= LIMIT_MS).length;
const near = results.filter(({ load }) => Math.abs(load / TRUE_LIMIT - 1) <= 0.15).length;
console.log(`\nOf ${trials} answers, ${held} held, and ${near} were within 15% of ${TRUE_LIMIT} requests/s.`);
