// How often a sweep's answer holds, and how near the true limit it is, on simulated servers in virtual time.
// Usage: tsx benchmarks/capacity.ts [--trials 40] [--seed 1000] [--max-time MINUTES] [--only TEXT]
import { parseArgs } from "node:util";
import { mean, median, quantile } from "simple-statistics";
import type { Slo } from "../src/bench/report/slo.ts";
import { DEFAULT_MAX_TIME_S, DEFAULT_RANGES } from "../src/bench/sweep/search.ts";
import { findCapacity } from "../src/bench/sweep/steps.ts";
import type { Axis, SloTarget } from "../src/bench/sweep/types.ts";
import { textTable } from "../src/bench/text-table.ts";
import { driveSearch, type QueueServer, serve, type Timing, toRecords } from "../test/bench/simulated-queues.ts";

interface Scenario {
  name: string;
  server: QueueServer;
  slo: Slo;
  percentile?: SloTarget["percentile"];
  axis?: Axis;
}

const slots = (count: number, lengths: QueueServer["lengths"], serviceS: number): QueueServer => ({
  slots: count,
  lengths,
  prefillS: serviceS / 8,
  decodeS: (7 * serviceS) / 8,
});
const batching: QueueServer = { slots: 128, lengths: "lognormal", prefillS: 0.05, decodeS: 2, slowdown: 0.02 };

const SCENARIOS: Scenario[] = [
  { name: "8 slots, fixed 0.41 s", server: slots(8, "fixed", 0.41), slo: { ttftMs: 1000 } },
  { name: "8 slots, fixed 0.41 s", server: slots(8, "fixed", 0.41), slo: { ttftMs: 100 } },
  { name: "8 slots, fixed 0.41 s", server: slots(8, "fixed", 0.41), slo: { ttftMs: 10_000 } },
  { name: "1 slot, fixed 0.05 s", server: slots(1, "fixed", 0.05), slo: { ttftMs: 500 } },
  { name: "1 slot, exponential 0.05 s", server: slots(1, "exponential", 0.05), slo: { ttftMs: 300 } },
  { name: "4 slots, exponential 0.2 s", server: slots(4, "exponential", 0.2), slo: { ttftMs: 1000 } },
  { name: "4 slots, exponential 0.2 s", server: slots(4, "exponential", 0.2), slo: { ttftMs: 300 }, percentile: "p90" },
  { name: "4 slots, lognormal 0.2 s", server: slots(4, "lognormal", 0.2), slo: { e2eMs: 400 }, percentile: "mean" },
  { name: "16 slots, lognormal 1 s", server: slots(16, "lognormal", 1), slo: { ttftMs: 500 } },
  { name: "16 slots, lognormal 1 s", server: slots(16, "lognormal", 1), slo: { e2eMs: 6000 } },
  { name: "64 slots, exponential 0.2 s", server: slots(64, "exponential", 0.2), slo: { ttftMs: 200 } },
  { name: "batching", server: batching, slo: { ttftMs: 2000, tpotMs: 40 } },
  { name: "batching", server: batching, slo: { ttftMs: 2000, tpotMs: 100 } },
  { name: "batching, 10 s answers", server: { ...batching, slots: 256, decodeS: 10 }, slo: { tpotMs: 250 } },
  { name: "4 slots, lognormal 2 s", server: slots(4, "lognormal", 2), slo: { ttftMs: 5000 } },
  { name: "2 slots, fixed 4 s", server: slots(2, "fixed", 4), slo: { ttftMs: 10_000 }, percentile: "p90" },
  { name: "8 slots, fixed 0.41 s", server: slots(8, "fixed", 0.41), slo: { ttftMs: 100 }, axis: "concurrency" },
  { name: "16 slots, lognormal 1 s", server: slots(16, "lognormal", 1), slo: { ttftMs: 2000 }, axis: "concurrency" },
  { name: "batching", server: batching, slo: { tpotMs: 40 }, axis: "concurrency" },
  { name: "batching", server: batching, slo: { e2eMs: 20_000 }, axis: "concurrency" },
];

const TRUTH_REQUESTS = 400_000;
const CHECK_REQUESTS = 20_000;

/** Judges a run with no code of the search's. */
function meets({ slo, percentile = "p99" }: Scenario, timings: Timing[]): boolean {
  const latencies = {
    ttftMs: ({ dueS, firstS }: Timing) => firstS - dueS,
    tpotMs: ({ firstS, endS, tokens }: Timing) => (endS - firstS) / (tokens - 1),
    e2eMs: ({ dueS, endS }: Timing) => endS - dueS,
  };
  return (Object.entries(slo) as [keyof Slo, number][]).every(([key, limitMs]) => {
    const values = timings.map(latencies[key]);
    return (
      1000 * (percentile === "mean" ? mean(values) : quantile(values, Number(percentile.slice(1)) / 100)) <= limitMs
    );
  });
}

function findTrueLimit(scenario: Scenario, axis: Axis): number {
  let [low, high] = axis === "rate" ? [0.01, 1000] : [1, 1024];
  while (axis === "rate" ? high > 1.003 * low : high > low + 1) {
    const middle = axis === "rate" ? Math.sqrt(low * high) : Math.ceil(Math.sqrt(low * high));
    if (meets(scenario, serve(scenario.server, axis, middle, TRUTH_REQUESTS, 1))) low = middle;
    else high = middle;
  }
  return low;
}

const text = { type: "string" } as const;
const { values } = parseArgs({ options: { trials: text, seed: text, "max-time": text, only: text } });
const [trials, firstSeed] = [Number(values.trials ?? 40), Number(values.seed ?? 1000)];
const maxTimeS = values["max-time"] ? 60 * Number(values["max-time"]) : DEFAULT_MAX_TIME_S;

const rows = [["Server", "SLO (ms)", "Axis", "Limit", "Held", "Within 15%", "Confirmed", "Of limit", "Minutes"]];
for (const scenario of SCENARIOS) {
  const { name, server, slo, percentile = "p99", axis = "rate" } = scenario;
  const limits = `${percentile} ${Object.entries(slo).map(([key, ms]) => `${key.slice(0, -2)}:${ms}`)}`;
  if (!`${name} ${limits} ${axis}`.match(values.only ?? "")) continue;
  const limit = findTrueLimit(scenario, axis);
  const plan = { axis, loads: DEFAULT_RANGES[axis], objective: { slo, percentile }, maxTimeS };
  const results = Array.from({ length: trials }, (_, trial) => {
    const seed = 100 * (firstSeed + trial);
    const { points, elapsedS } = driveSearch(plan, (load, count, at) =>
      toRecords(serve(server, axis, load, count, seed + at), axis, load),
    );
    const [{ load = 0, confirmed = false } = {}] = findCapacity(plan, points) ?? [];
    const held = load > 0 && meets(scenario, serve(server, axis, load, CHECK_REQUESTS, seed + 99));
    return { share: load / limit, held, near: Math.abs(load / limit - 1) <= 0.15, confirmed, minutes: elapsedS / 60 };
  });
  const count = (key: "held" | "near" | "confirmed") => `${results.filter((result) => result[key]).length}/${trials}`;
  const range = (key: "share" | "minutes", digits: number) => {
    const each = results.map((result) => result[key]);
    const [least, middle, most] = [Math.min(...each), median(each), Math.max(...each)].map((x) => x.toFixed(digits));
    return `${middle} (${least} to ${most})`;
  };
  const counts = [count("held"), count("near"), count("confirmed")];
  rows.push([name, limits, axis, limit.toPrecision(3), ...counts, range("share", 2), range("minutes", 0)]);
}
console.log(textTable(rows));
