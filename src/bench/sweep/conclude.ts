// From a sweep's points to its knee and its answer.

import { arrivalNoun } from "../load-words.ts";
import { throughputText } from "../report/text.ts";
import type { Row } from "../words.ts";
import { counted, formatAmount, grouped, listed } from "../words.ts";
import { describeDeployment, measureReplica, planDeployment } from "./cost.ts";
import { byLoad, holds, listLimits } from "./point.ts";
import { hasFixedLength, type SweepPlan, seeksLimit } from "./search.ts";
import { arrivalsToConfirm, findCapacity } from "./steps.ts";
import type { Axis, Capacity, MeasuredPoint, Point, SloTarget, Sweep } from "./types.ts";

type EndedPlan = SweepPlan & Pick<Sweep, "interrupted">;

/** The next search is offered so many times the highest load. */
const FURTHER = 4;

/** Kleinrock's power. Past its peak, more load raises latency by a larger share than it raises throughput. */
function computePower({ result: { rps, e2eMs } }: Point): number {
  return rps && e2eMs ? rps / e2eMs.mean : 0;
}

function dropInvalid<Each extends Point>(points: Each[]): Each[] {
  return points.filter(({ result }) => result.verdict !== "invalid");
}

function findPeak<Each extends Point>(points: Each[]): Each | undefined {
  return dropInvalid(points).toSorted((a, b) => computePower(b) - computePower(a))[0];
}

/** A peak at either end may lie further out, except that no concurrency is below 1. */
function findKnee(axis: Axis, points: Point[]): Point | undefined {
  const [sound, peak] = [dropInvalid(points), findPeak(points)];
  const isLowest = peak?.load === sound[0]?.load && !(axis === "concurrency" && peak?.load === 1);
  return peak?.load === sound.at(-1)?.load || isLowest ? undefined : peak;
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
  return `The knee is at or ${peak.load === sound[0]?.load ? "below" : "above"} ${withThroughput(axis, peak)}`;
}

export function describeSlo(objective: SloTarget): string {
  return listed(listLimits(objective).map(({ label, limitMs }) => `${label} within ${formatAmount(limitMs, "ms")}`));
}

function rateUnit(axis: Axis, { result }: Point): string {
  return `${arrivalNoun(axis === "rate" && result.settings?.multiTurn)}s/s`;
}

function describeMiss(axis: Axis, point: Point): string {
  return `At ${pointName(axis, point)}, ${listed(point.misses)}.`;
}

function describeEvidence(plan: EndedPlan, points: MeasuredPoint[], { confirmed }: Capacity, point: MeasuredPoint) {
  const { requests, durationS } = point.result;
  const run = `a run of ${counted(requests.sent, "request")} in ${grouped(durationS, durationS < 10 ? 1 : 0)} s`;
  const held = `It ${plan.objective ? `kept ${describeSlo(plan.objective)}` : "kept up"} in ${run}`;
  if (confirmed) return `${held}.`;
  const needed = arrivalsToConfirm(plan, points, point.load);
  const length = counted(needed, arrivalNoun(point.result.settings?.multiTurn));
  if (Array.isArray(plan.loads)) {
    const flag = plan.axis === "rate" ? "--rate" : "-c";
    const range = `${points[0]?.load}..${Math.max(FURTHER * point.load, points.at(-1)?.load ?? 0)}`;
    return `${held}. To have an answer confirmed, search a range, as with ${flag} ${range}.`;
  }
  if (points.some((each) => each.stage === "confirm" && !holds(each))) return `${held}, but confirming runs missed.`;
  if (point.counts.arrivals >= needed) return `${held}, but no second run checked that.`;
  const timeFix = plan.interrupted ? "Let the sweep finish" : "Raise --max-time";
  const fix = hasFixedLength(plan) ? "Drop -n and --duration" : timeFix;
  return `${held}, but confirming it takes ${length}. ${fix}.`;
}

function describeSaturation(axis: Axis, { rate, saturation }: Capacity, point: Point): string {
  const most = formatAmount(Number(saturation.rate.toPrecision(3)), rateUnit(axis, point));
  const share = `${grouped((100 * rate) / saturation.rate)}%`;
  if (saturation.reached) return `This load is ${share} of saturation, which is at ${most}.`;
  return `Saturation was not reached${saturation.rate > 1.01 * rate ? `: the server also served ${most}` : ""}.`;
}

function describeRates({ result }: Point): string {
  const { outputTokensPerSPerUser: perUser, gpu } = result;
  const others = [
    perUser && `${formatAmount(perUser, "tokens/s")} for each user`,
    gpu?.outputTokensPerSPerGpu && `${formatAmount(gpu.outputTokensPerSPerGpu, "tokens/s")} for each GPU`,
    gpu?.joulesPerOutputToken && formatAmount(gpu.joulesPerOutputToken, "J per output token"),
  ].filter((each) => typeof each === "string");
  return `At capacity, it gives ${listed([throughputText(result), ...others])}.`;
}

/** The answer comes first, in a short sentence of its own. */
function describeCapacity(plan: EndedPlan, points: MeasuredPoint[], capacity: Capacity, point: MeasuredPoint) {
  const { axis } = plan;
  const isTop = point.load === points.at(-1)?.load;
  const beyond = points.find((each) => each.load > point.load && !holds(each));
  const hasMargin =
    axis === "rate" && capacity.confirmed && !isTop && capacity.limit !== null && capacity.limit > point.load;
  const answer = `${isTop ? "at least " : ""}${pointName(axis, point)}${capacity.confirmed ? "" : " (not confirmed)"}`;
  return [
    `Capacity is ${answer}.`,
    describeEvidence(plan, points, capacity, point),
    describeSaturation(axis, capacity, point),
    hasMargin
      ? `The limit is near ${formatAmount(capacity.limit as number, rateUnit(axis, point))}, where runs pass or miss by luck.`
      : beyond && describeMiss(axis, beyond),
    describeRates(point),
  ].filter((sentence) => sentence !== undefined);
}

function describeNoCapacity({ axis, objective }: SweepPlan, points: Point[]): string[] {
  const miss = points.find((point) => !holds(point));
  const goal = objective ? `keeps ${describeSlo(objective)}` : "is kept up with";
  const answer = points.some(holds) ? `No load ${goal} in a long run.` : `No load tried ${goal}.`;
  return miss ? [answer, describeMiss(axis, miss)] : [answer];
}

function priceSweep({ axis, pricing = {} }: SweepPlan, point: MeasuredPoint | undefined) {
  if (!point || (pricing.targetRate ?? pricing.pricePerHour) === undefined) return { deployment: null, sentences: [] };
  // Without a target rate, the cost is that of the measured throughput, as in `report`.
  const isScaled = axis === "rate" && pricing.targetRate !== undefined;
  const offered = isScaled ? { rate: point.load, arrivals: point.counts.arrivals } : undefined;
  const replica = measureReplica(point.result, offered);
  const deployment = planDeployment(axis === "rate" ? { ...replica, rate: point.load } : replica, pricing);
  const sentences = describeDeployment(deployment, rateUnit(axis, point));
  if (axis === "concurrency" && pricing.targetRate !== undefined)
    sentences.push("These clients wait for their answers. Sweep --rate to allow for the bursts of open traffic.");
  return { deployment, sentences };
}

/** How to go on, where what was sought lies past the highest load. */
function adviceOnHigher(plan: SweepPlan, points: Point[]): string[] {
  const { axis, requests = Number.POSITIVE_INFINITY } = plan;
  const top = points.at(-1) as Point;
  if (!holds(top) || !(seeksLimit(plan) || (points.length > 1 && findPeak(points)?.load === top.load))) return [];
  const to = FURTHER * top.load;
  if (axis === "rate") return [`To look higher, give --rate ${top.load}..${to}.`];
  return [`To look higher, give -c ${top.load}..${to}${requests < to ? ` and -n ${to} or more` : ""}.`];
}

/** No higher load was tried than the best, so the limit may lie further out. */
export function isOpenEnded({ best, points }: Sweep): boolean {
  return best === points.at(-1)?.load;
}

/** What could make the answer wrong. */
function doubts(axis: Axis, points: Point[], capacity: Capacity | undefined): string[] {
  const names = (some: Point[]) => listed([...new Set(some.map((point) => pointName(axis, point)))]);
  // A confirming run outweighs a shorter one that missed.
  const missedBelow = points.filter(
    (point) => capacity?.confirmed === false && !holds(point) && point.load < capacity.load,
  );
  const suspects = points.filter(({ result }) => result.verdict === "suspect");
  return [
    missedBelow.length > 0 && `A lower load missed (${names(missedBelow)}), so make longer runs to be sure.`,
    suspects.length > 0 && `The metrics are suspect at ${names(suspects)}.`,
  ].filter((doubt) => doubt !== false);
}

/** `measured` is in the order of the runs. */
export function concludeSweep(
  plan: SweepPlan,
  measured: MeasuredPoint[],
  { outOfTime, ...facts }: Pick<Sweep, "subject" | "workload" | "interrupted"> & { outOfTime?: boolean },
): Sweep {
  const { axis, objective } = plan;
  const points = byLoad(measured);
  const [capacity, point] = findCapacity(plan, measured) ?? [];
  const { deployment, sentences: costs } = priceSweep(plan, seeksLimit(plan) ? point : findPeak(points));
  const knee = `${kneeClause(axis, points)}.`;
  const describe = () => {
    const ended = { ...plan, interrupted: facts.interrupted };
    if (capacity && point) return [...describeCapacity(ended, points, capacity, point), ...costs, knee];
    if (seeksLimit(plan)) return [...describeNoCapacity(plan, points), knee];
    const miss = points.find((each) => !holds(each));
    return [knee, ...costs, ...(miss ? [describeMiss(axis, miss)] : [])];
  };
  const stops = [facts.interrupted && "The sweep stopped early.", outOfTime && "The sweep stopped at --max-time."];
  const [answer, ...rest] =
    points.length > 0
      ? [...describe(), ...adviceOnHigher(plan, points), ...doubts(axis, points, capacity)]
      : ["No point finished."];
  return {
    schema: 1,
    kind: "sweep",
    axis,
    summary: [answer, ...stops, ...rest].filter(Boolean).join(" "),
    ...facts,
    objective,
    knee: findKnee(axis, points)?.load ?? null,
    best: objective && (capacity?.load ?? null),
    capacity: capacity ?? null,
    deployment,
    points,
  };
}

/** A sweep's summary starts with its answer. */
export function splitSummary({ summary }: Sweep): [answer: string, ...notes: string[]] {
  return summary.split(/(?<=\.) (?=[A-Z])/) as [string];
}

/** Lists each finding once, with the message of the highest load that had it. */
export function findingRows({ axis, points, capacity }: Sweep): Row[] {
  const all = points
    .flatMap((point) => point.result.findings.map((finding) => ({ ...finding, ...point })))
    // A confirmed answer does not rest on the short runs.
    .filter(({ code }) => code !== "few-samples" || !capacity?.confirmed);
  const highest = new Map(all.map((finding) => [finding.code, finding]));
  return [...highest.values()].map(({ code, message, ...point }) => {
    const below = all.filter((other) => other.code === code && other.load < point.load);
    const lower = [...new Set(below.map((other) => other.load))];
    return [
      code,
      `At ${pointName(axis, point)}${lower.length > 0 ? ` (also at ${lower.join(", ")})` : ""}: ${message}`,
    ];
  });
}
