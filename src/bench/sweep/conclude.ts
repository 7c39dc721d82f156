// From a sweep's points to its knee and its answer.
import { amountOf, listed } from "../words.ts";
import { byLoad, holds, limitsOf } from "./point.ts";
import type { SweepPlan } from "./search.ts";
import type { Axis, Objective, Point, Sweep } from "./types.ts";

/** Kleinrock's power. Past its peak, more load raises latency by a larger share than it raises throughput. */
function powerOf({ result: { rps, e2eMs } }: Point): number {
  return rps && e2eMs ? rps / e2eMs.mean : 0;
}

function soundOf(points: Point[]): Point[] {
  return points.filter(({ result }) => result.verdict !== "invalid");
}

function peakOf(points: Point[]): Point | undefined {
  return soundOf(points).toSorted((a, b) => powerOf(b) - powerOf(a))[0];
}

/** A peak at either end may lie further out, except that no concurrency is below 1. */
function kneeOf(axis: Axis, points: Point[]): Point | undefined {
  const [sound, peak] = [soundOf(points), peakOf(points)];
  const isLowest = peak === sound[0] && !(axis === "concurrency" && peak?.load === 1);
  return peak === sound.at(-1) || isLowest ? undefined : peak;
}

export function loadName(axis: Axis, load: number): string {
  return axis === "concurrency" ? `concurrency ${load}` : `${load} requests/s`;
}

function withThroughput(axis: Axis, { load, result }: Point): string {
  return `${loadName(axis, load)} (${amountOf(result.outputTokensPerS ?? 0, "output tokens/s")})`;
}

function kneeClause(axis: Axis, points: Point[]): string {
  const [sound, peak, knee] = [soundOf(points), peakOf(points), kneeOf(axis, points)];
  if (knee) return `The knee is at ${withThroughput(axis, knee)}`;
  if (!peak || sound.length < 2) return "There are too few valid points to show a knee";
  return `The knee is at or ${peak === sound[0] ? "below" : "above"} ${withThroughput(axis, peak)}`;
}

export function describeObjective(objective: Objective): string {
  return listed(limitsOf(objective).map(({ label, limitMs }) => `${label} within ${amountOf(limitMs, "ms")}`));
}

function answerClause({ axis, objective }: SweepPlan, points: Point[]): string | undefined {
  const best = points.findLast(holds);
  const beyond = points.find(({ load }) => load > (best?.load ?? 0));
  const why = beyond && `at ${loadName(axis, beyond.load)}, ${listed(beyond.misses)}`;
  if (!objective)
    return why && best ? `the most load that it keeps up with is ${withThroughput(axis, best)}: ${why}` : why;
  const goal = describeObjective(objective);
  if (!best) return `no load tried keeps ${goal}: ${why}`;
  if (!beyond) return `the most load tried, ${withThroughput(axis, best)}, still keeps ${goal}`;
  return `the most load that keeps ${goal} is ${withThroughput(axis, best)}: ${why}`;
}

/** What could make the answer wrong. */
function doubts(axis: Axis, points: Point[]): string[] {
  const names = (some: Point[]) => listed(some.map(({ load }) => loadName(axis, load)));
  const best = points.findLast(holds);
  const missedBelow = points.filter((point) => !holds(point) && point.load < (best?.load ?? 0));
  const suspects = points.filter(({ result }) => result.verdict === "suspect");
  return [
    missedBelow.length > 0 && `A lower load missed (${names(missedBelow)}), so make longer runs to be sure.`,
    suspects.length > 0 && `The figures are suspect at ${names(suspects)}.`,
  ].filter((doubt) => doubt !== false);
}

export function concludeSweep(
  plan: SweepPlan,
  measured: Point[],
  facts: Pick<Sweep, "subject" | "workload" | "interrupted">,
): Sweep {
  const { axis, objective } = plan;
  const points = byLoad(measured);
  const sentence = [kneeClause(axis, points), answerClause(plan, points)].filter(Boolean).join("; ");
  const sentences = points.length > 0 ? [`${sentence}.`, ...doubts(axis, points)] : ["No point finished."];
  return {
    schema: 1,
    kind: "sweep",
    axis,
    summary: [...(facts.interrupted ? ["The sweep stopped early."] : []), ...sentences].join(" "),
    ...facts,
    objective,
    knee: kneeOf(axis, points)?.load ?? null,
    best: points.findLast(({ meets }) => meets)?.load ?? null,
    points,
  };
}
