import type { Report } from "../report/report.ts";
import { SLO_LABELS, type Slo } from "../report/slo.ts";
import { formatAmount, grouped } from "../words.ts";
import type { QueueGrowth } from "./queue-growth.ts";
import type { Point, SloTarget } from "./types.ts";

/** With fewer requests than this, a server with a quarter of its capacity to spare often seems to fall behind. */
const TELLING_REQUESTS = 100;

export function listLimits({ slo, percentile }: SloTarget) {
  return (Object.keys(slo) as (keyof Slo)[]).map((key) => ({
    key,
    label: `${SLO_LABELS[key]} ${percentile}`,
    limitMs: slo[key] as number,
  }));
}

function latencyMisses(result: Report, objective: SloTarget): string[] {
  return listLimits(objective).flatMap(({ key, label, limitMs }) => {
    const ms = result[key]?.[objective.percentile];
    if (ms === undefined) return result.requests.completed > 0 ? `${label} could not be measured` : [];
    return ms > limitMs ? `${label} is ${formatAmount(ms, "ms")}` : [];
  });
}

function queueMiss(waitsMs: number[], requests: number): string {
  const rise = `with waits rising from ${waitsMs.map((ms) => formatAmount(ms, "ms")).join(" to ")}`;
  if (requests >= TELLING_REQUESTS) return `a queue builds, ${rise}`;
  return `a queue may be building, ${rise} (in only ${requests} requests a burst can do that, so raise -n or --duration)`;
}

/** `queueGrowth` is for a run at a rate. Failed requests have no latency, so an invalid run meets nothing. */
export function judgePoint(
  load: number,
  result: Report,
  objective: SloTarget | null,
  queueGrowth?: QueueGrowth,
): Point {
  const { failed, sent } = result.requests;
  const misses = objective ? latencyMisses(result, objective) : [];
  if (result.verdict === "invalid") misses.unshift(`${grouped(failed)} of ${grouped(sent)} requests failed`);
  const growth = misses.length === 0 && queueGrowth?.growth();
  if (growth) misses.push(queueMiss(growth, sent));
  return { load, meets: objective && misses.length === 0, misses, result };
}

export function holds({ misses }: Point): boolean {
  return misses.length === 0;
}

export function byLoad(points: Point[]): Point[] {
  return points.toSorted((a, b) => a.load - b.load);
}
