// Servers in virtual time, for driving a sweep's search. Times are in seconds until they become records.
import { randomExponential, randomLogNormal } from "d3-random";
import { arrivalTimes } from "../../src/bench/load/arrivals.ts";
import type { RequestRecord } from "../../src/bench/record.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { judgeStep } from "../../src/bench/sweep/point.ts";
import type { SweepPlan } from "../../src/bench/sweep/search.ts";
import { nextStep } from "../../src/bench/sweep/steps.ts";
import { PointTally } from "../../src/bench/sweep/tally.ts";
import type { Axis, MeasuredPoint } from "../../src/bench/sweep/types.ts";
import { seededRandom } from "../../src/random.ts";

export interface QueueServer {
  slots: number;
  /** The mean time that an answer takes after its first token, when it runs alone. */
  decodeS: number;
  /** From getting a slot to the first token. */
  prefillS: number;
  lengths: "fixed" | "exponential" | "lognormal";
  /** Continuous batching: each further request in the batch slows every decode step by this share. */
  slowdown?: number;
}

export interface Timing {
  dueS: number;
  firstS: number;
  endS: number;
  tokens: number;
}

const MEAN_TOKENS = 100;

function drawLengths({ lengths }: QueueServer, seed: number): () => number {
  const source = seededRandom(seed);
  const draw = {
    fixed: () => 1,
    exponential: randomExponential.source(source)(1),
    lognormal: randomLogNormal.source(source)(-0.32, 0.8),
  }[lengths];
  return () => Math.max(1, Math.round(MEAN_TOKENS * draw()));
}

/** First come, first served. A concurrency sends each next request when one ends. */
export function serve(server: QueueServer, axis: Axis, load: number, count: number, seed: number): Timing[] {
  const { slots, decodeS, prefillS, slowdown = 0 } = server;
  const length = drawLengths(server, seed);
  const dueAt = arrivalTimes({ kind: "rate", perS: load, burstiness: 1 }, seed, count);
  const timings: Timing[] = [];
  const arrive = (dueS: number) => timings.push({ dueS, firstS: 0, endS: 0, tokens: length() + 1 });
  for (let index = 0; index < (axis === "rate" ? count : Math.min(load, count)); index++)
    arrive(axis === "rate" ? dueAt(index) / 1000 : 0);
  // `work` is the progress that a request in the batch from the start would have made. The batch is sorted by its end.
  const batch: { timing: Timing; endWork: number }[] = [];
  let [nowS, work, admitted] = [0, 0, 0];
  while (admitted < count || batch.length > 0) {
    const pace = 1 + slowdown * Math.max(0, batch.length - 1);
    const [soonest, next] = [batch[0], batch.length < slots ? timings[admitted] : undefined];
    const endS = soonest ? nowS + (soonest.endWork - work) * pace : Number.POSITIVE_INFINITY;
    const startS = next ? Math.max(nowS, next.dueS) : Number.POSITIVE_INFINITY;
    work += (Math.min(startS, endS) - nowS) / pace;
    nowS = Math.min(startS, endS);
    if (next && startS <= endS) {
      next.firstS = nowS + prefillS;
      const endWork = work + prefillS + (decodeS * (next.tokens - 1)) / MEAN_TOKENS;
      batch.splice(batch.findLastIndex((each) => each.endWork <= endWork) + 1, 0, { timing: next, endWork });
      admitted++;
    } else {
      (batch.shift() as (typeof batch)[number]).timing.endS = nowS;
      if (timings.length < count) arrive(nowS);
    }
  }
  return timings;
}

export function toRecords(timings: Timing[], axis: Axis, load: number): RequestRecord[] {
  const run = {
    id: "run",
    originMs: 0,
    workload: "workload",
    planned: timings.length,
    concurrency: axis === "rate" ? 0 : load,
    load: { kind: "concurrency", staggerMs: 0 },
  } as const;
  return timings.map(({ dueS, firstS, endS, tokens }, index) => ({
    v: 1,
    run,
    index,
    outcome: "completed",
    inputTokens: 10,
    askedTokens: tokens,
    outputTokens: tokens,
    tokenSource: "engine",
    dueMs: 1000 * dueS,
    sentMs: 1000 * dueS,
    chunksMs: [1000 * firstS, 1000 * endS],
    endMs: 1000 * endS,
  }));
}

/** Runs the real search in virtual time. `run` gives the records of the sweep's run number `at`. */
export function driveSearch(plan: SweepPlan, run: (load: number, count: number, at: number) => RequestRecord[]) {
  const points: MeasuredPoint[] = [];
  let elapsedS = 0;
  let step = nextStep(plan, points, elapsedS);
  for (; typeof step === "object"; step = nextStep(plan, points, elapsedS)) {
    const count = step.arrivals ?? plan.requests ?? Math.ceil(Number(plan.durationS) * step.load);
    const records = run(step.load, count, step.stage === "search" ? 0 : points.length);
    const tally = new PointTally(plan.objective);
    for (const record of records) tally.add(record);
    const report = buildReport(records, { maxErrorRate: 0, slo: plan.objective?.slo });
    points.push(judgeStep(plan, step, report, tally));
    elapsedS += report.durationS;
  }
  return { points, elapsedS, outOfTime: step === "out of time" };
}
