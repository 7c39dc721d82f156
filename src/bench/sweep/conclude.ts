// From a sweep's points to its knee and its answer.

import { arrivalNoun } from "../load-words.ts";
import { throughputText } from "../report/text.ts";
import type { Row } from "../words.ts";
import { formatAmount, listed } from "../words.ts";
import { byLoad, holds, listLimits } from "./point.ts";
import { type SweepPlan, seeksEdge } from "./search.ts";
import type { Axis, Point, SloTarget, Sweep } from "./types.ts";

/** The next search is offered so many times the highest load. */
const FURTHER = 4;

/** Kleinrock's power. Past its peak, more load raises latency by a larger share than it raises throughput. */
function computePower({ result: { rps, e2eMs } }: Point): number {
  return rps && e2eMs ? rps / e2eMs.mean : 0;
}

function dropInvalid(points: Point[]): Point[] {
  return points.filter(({ result }) => result.verdict !== "invalid");
}

function findPeak(points: Point[]): Point | undefined {
  return dropInvalid(points).toSorted((a, b) => computePower(b) - computePower(a))[0];
}

/** A peak at either end may lie further out, except that no concurrency is below 1. */
function findKnee(axis: Axis, points: Point[]): Point | undefined {
  const [sound, peak] = [dropInvalid(points), findPeak(points)];
  const isLowest = peak === sound[0] && !(axis === "concurrency" && peak?.load === 1);
  return peak === sound.at(-1) || isLowest ? undefined : peak;
}

export function loadName(axis: Axis, load: number, multiTurn: boolean | undefined): string {
  return axis === "concurrency" ? `concurrency ${load}` : `${load} ${arrivalNoun(multiTurn)}s/s`;
}

export function pointName(axis: Axis, { load, result }: Point): string {
  return loadName(axis, load, result.settings?.multiTurn);
}

function withThroughput(axis: Axis, point: Point): string {
  return `${pointName(axis, point)} (${throughputText(point.result)})`;
}

function kneeClause(axis: Axis, points: Point[]): string {
  const [sound, peak, knee] = [dropInvalid(points), findPeak(points), findKnee(axis, points)];
  if (knee) return `The knee is at ${withThroughput(axis, knee)}`;
  if (!peak || sound.length < 2) return "There are too few valid points to show a knee";
  return `The knee is at or ${peak === sound[0] ? "below" : "above"} ${withThroughput(axis, peak)}`;
}

export function describeSlo(objective: SloTarget): string {
  return listed(listLimits(objective).map(({ label, limitMs }) => `${label} within ${formatAmount(limitMs, "ms")}`));
}

function answerClause({ axis, objective }: SweepPlan, points: Point[]): string | undefined {
  const best = points.findLast(holds);
  const beyond = points.find(({ load }) => load > (best?.load ?? 0));
  const why = beyond && `at ${pointName(axis, beyond)}, ${listed(beyond.misses)}`;
  const goal = objective && describeSlo(objective);
  if (!best) return goal ? `no load tried keeps ${goal}: ${why}` : why;
  const most = `the most load that ${goal ? `keeps ${goal}` : "it keeps up with"}`;
  if (beyond) return `${most} is ${withThroughput(axis, best)}: ${why}`;
  // Clients that wait for their answers are always kept up with.
  return goal || axis === "rate" ? `${most} is at least ${withThroughput(axis, best)}, the highest tried` : undefined;
}

/** How to go on, where what was sought lies past the highest load. */
function adviceOnHigher(plan: SweepPlan, points: Point[]): string[] {
  const { axis, requests = Number.POSITIVE_INFINITY } = plan;
  const top = points.at(-1) as Point;
  if (!holds(top) || !(seeksEdge(plan) || (points.length > 1 && findPeak(points) === top))) return [];
  const to = FURTHER * top.load;
  if (axis === "rate") return [`To look higher, give --rate ${top.load}..${to}.`];
  return [`To look higher, give -c ${top.load}..${to}${requests < to ? ` and -n ${to} or more` : ""}.`];
}

/** No higher load was tried than the best, so the limit may lie further out. */
export function isOpenEnded({ best, points }: Sweep): boolean {
  return best === points.at(-1)?.load;
}

/** What could make the answer wrong. */
function doubts(axis: Axis, points: Point[]): string[] {
  const names = (some: Point[]) => listed(some.map((point) => pointName(axis, point)));
  const best = points.findLast(holds);
  const missedBelow = points.filter((point) => !holds(point) && point.load < (best?.load ?? 0));
  const suspects = points.filter(({ result }) => result.verdict === "suspect");
  return [
    missedBelow.length > 0 && `A lower load missed (${names(missedBelow)}), so make longer runs to be sure.`,
    suspects.length > 0 && `The metrics are suspect at ${names(suspects)}.`,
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
  const sentences =
    points.length > 0
      ? [`${sentence}.`, ...adviceOnHigher(plan, points), ...doubts(axis, points)]
      : ["No point finished."];
  return {
    schema: 1,
    kind: "sweep",
    axis,
    summary: [...(facts.interrupted ? ["The sweep stopped early."] : []), ...sentences].join(" "),
    ...facts,
    objective,
    knee: findKnee(axis, points)?.load ?? null,
    best: points.findLast(({ meets }) => meets)?.load ?? null,
    points,
  };
}

/** Lists each finding once, with the message of the highest load that had it. */
export function findingRows({ axis, points }: Sweep): Row[] {
  const all = points.flatMap((point) => point.result.findings.map((finding) => ({ ...finding, ...point })));
  const highest = new Map(all.map((finding) => [finding.code, finding]));
  return [...highest.values()].map(({ code, message, ...point }) => {
    const lower = all.filter((other) => other.code === code && other.load < point.load).map((other) => other.load);
    return [
      code,
      `At ${pointName(axis, point)}${lower.length > 0 ? ` (also at ${lower.join(", ")})` : ""}: ${message}`,
    ];
  });
}
