import { arrivalTimes } from "../../src/bench/load/arrivals.ts";
import { concludeSweep } from "../../src/bench/sweep/conclude.ts";
import { DEFAULT_MAX_TIME_S, DEFAULT_RANGES } from "../../src/bench/sweep/search.ts";
import { driveSearch, serve, toRecords } from "./simulated-queues.ts";
import { record } from "./support.ts";

/** Records from a server with so many slots, whose every answer takes 100 ms and starts after 10. */
export function simulate(axis, load, count, { slots, burstiness = null, failsAbove = Infinity, fields = {} }) {
  const run = { ...record().run, planned: count, concurrency: axis === "rate" ? 0 : load };
  const dueAt = arrivalTimes({ kind: "rate", perS: load, burstiness }, 0, count);
  const records = [];
  for (let index = 0; index < count; index++) {
    const dueMs = axis === "rate" ? dueAt(index) : (records[index - load]?.endMs ?? 0);
    const startMs = Math.max(dueMs, records[index - slots]?.endMs ?? 0);
    const failure = load > failsAbove &&
      index === 0 && { outcome: "failed", error: { cause: "http-503", message: "" } };
    const times = { dueMs, sentMs: dueMs, chunksMs: [startMs + 10, startMs + 100], endMs: startMs + 100 };
    records.push(record({ run, index, ...times, ...failure, ...fields }));
  }
  return records;
}

/** `count` fixes every run's length, as -n does. `run` stands in for the server of `simulate`. */
export function sweep({ axis = "concurrency", loads = DEFAULT_RANGES[axis], slo, percentile = "p99", count, ...rest }) {
  const { maxTimeS = DEFAULT_MAX_TIME_S, pricing, run = (load, length) => simulate(axis, load, length, rest) } = rest;
  const plan = { axis, loads, objective: slo ? { slo, percentile } : null, requests: count, maxTimeS, pricing };
  const { points, elapsedS, outOfTime } = driveSearch(plan, run);
  const facts = { subject: "a server", workload: "a workload", interrupted: false, outOfTime };
  const tried = points.filter(({ stage }) => stage === "search").map(({ load }) => load);
  return { ...concludeSweep(plan, points, facts), tried, elapsedS };
}

/** It saturates at 19.5 requests/s, and its p99 TTFT reaches 1 s at 17.4. */
const QUEUE = { slots: 8, lengths: "fixed", prefillS: 0.05, decodeS: 0.36 };
export const onQueue = (seed, change = (records) => records) => ({
  axis: "rate",
  slo: { ttftMs: 1000 },
  run: (load, count, at) => change(toRecords(serve(QUEUE, "rate", load, count, seed + at), "rate", load), at),
});
