import type { Slo } from "../report/objectives.ts";
import type { Report } from "../report/report.ts";
import { amountOf, grouped } from "../words.ts";
import type { Backlog } from "./backlog.ts";
import type { Objective, Point } from "./types.ts";

const LABELS = { ttftMs: "TTFT", tpotMs: "TPOT", e2eMs: "end-to-end" };

export function limitsOf({ slo, percentile }: Objective) {
  return (Object.keys(slo) as (keyof Slo)[]).map((key) => ({
    key,
    label: `${LABELS[key]} ${percentile}`,
    limitMs: slo[key] as number,
  }));
}

function latencyMisses(result: Report, objective: Objective): string[] {
  return limitsOf(objective).flatMap(({ key, label, limitMs }) => {
    const ms = result[key]?.[objective.percentile] ?? 0;
    return ms > limitMs ? `${label} is ${amountOf(ms, "ms")}` : [];
  });
}

/** `backlog` is for a run at a rate. Failed requests have no latency, so an invalid run meets nothing. */
export function pointOf(load: number, result: Report, objective: Objective | null, backlog?: Backlog): Point {
  const { failed, sent } = result.requests;
  const misses = objective ? latencyMisses(result, objective) : [];
  if (result.verdict === "invalid") misses.unshift(`${grouped(failed)} of ${grouped(sent)} requests failed`);
  const growth = misses.length === 0 && backlog?.growth();
  if (growth)
    misses.push(`a queue builds, with waits rising from ${growth.map((ms) => amountOf(ms, "ms")).join(" to ")}`);
  return { load, meets: objective && misses.length === 0, misses, result };
}

export function holds({ misses }: Point): boolean {
  return misses.length === 0;
}

export function byLoad(points: Point[]): Point[] {
  return points.toSorted((a, b) => a.load - b.load);
}
