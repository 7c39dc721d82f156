// The regression gate: from two sets of runs to a decision.

import { median } from "simple-statistics";
import { describeAnswers, describeConcurrency, describeLoadPattern } from "../load-words.ts";
import type { LoadPattern } from "../record.ts";
import { givenLabel } from "../report/labels.ts";
import { SAMPLES_NEEDED } from "../report/samples.ts";
import { counted, formatAmount, listed } from "../words.ts";
import { compareAgreement, noteUnevenVerification } from "./agreement.ts";
import { CONFIDENCE, independentChange, interleavedChange, judgeChange, runsToSettle } from "./change.ts";
import { checkComparable, notesOnPair, notesOnSide } from "./comparability.ts";
import { listUnfairness } from "./fairness.ts";
import {
  type CompareOptions,
  defaultMetrics,
  findRunWithout,
  type Limit,
  type Metric,
  missingMetric,
  pickMetricName,
} from "./metrics.ts";
import { areInterleaved, type Measurements, type Run, type Runs } from "./runs.ts";
import { compareSlices, type SlicePair } from "./slices.ts";
import type { CheckedLimit, ComparedMetric, Comparison, Decision, Side, Slicing } from "./types.ts";
import { summarize } from "./wording.ts";

export function worstDecision(decisions: Decision[]): Decision {
  return (["regression", "inconclusive"] as const).find((decision) => decisions.includes(decision)) ?? "pass";
}

export function checkMetricsPresent(runs: Run[], { metrics = [], limits = [] }: CompareOptions): void {
  for (const metric of metrics) {
    const run = findRunWithout(metric, runs);
    if (run) throw missingMetric(metric, run.source, "--metrics");
  }
  for (const { metric } of limits) {
    const run = runs.find((each) => metric.read(each) === undefined);
    if (run) throw missingMetric(metric, run.source, "--limit");
  }
}

function readValues(metric: Metric, runs: Run[]): number[] {
  return runs.map((run) => metric.read(run) as number);
}

function compareMetrics(baseline: Run[], candidate: Run[], options: CompareOptions): ComparedMetric[] {
  const [before, after] = [baseline[0]?.slices, candidate[0]?.slices];
  if (before && after)
    return compareSlices(
      before.map((slice, at): SlicePair => [slice, after[at] as Measurements]),
      options,
    );
  const all = [...baseline, ...candidate];
  const metrics = options.metrics ?? defaultMetrics(all);
  checkMetricsPresent(all, { ...options, metrics, limits: [] });
  const estimateChange = areInterleaved(baseline, candidate) ? interleavedChange : independentChange;
  return metrics.map((metric) => {
    const estimate = estimateChange(readValues(metric, baseline), readValues(metric, candidate));
    const gate = { threshold: options.threshold, higherIsBetter: metric.higherIsBetter, metricCount: metrics.length };
    const { decision, change, interval = null, isFaster = false } = judgeChange(estimate, gate);
    const needed = decision === "inconclusive" ? runsToSettle(estimate, gate) : undefined;
    // A plan takes the sides as alike in noise, so it can come to no more runs than have already failed to settle it.
    const moreThanNow = Math.min(baseline.length, candidate.length) + 1;
    return {
      ...pickMetricName(metric),
      decision,
      baseline: estimate.baseline,
      candidate: estimate.candidate,
      change,
      interval,
      runsToSettle: needed === undefined ? null : Math.max(needed, moreThanNow),
      faster: isFaster,
    };
  });
}

function breaks(limit: number, value: number, higherIsBetter: boolean): boolean {
  return higherIsBetter ? value < limit : value > limit;
}

/** The median run is judged, so one disturbed run breaks no limit. */
function checkLimit({ metric, value: limit }: Limit, candidate: Run[]): CheckedLimit {
  const runs = readValues(metric, candidate);
  const value = median(runs);
  const decision = breaks(limit, value, metric.higherIsBetter) ? "regression" : "pass";
  return { ...pickMetricName(metric), decision, limit, candidate: { value, runs, setAside: [] } };
}

function limitNotes({ label, unit, limit, higherIsBetter, decision, candidate: { runs } }: CheckedLimit): string[] {
  const broken = runs.filter((value) => breaks(limit, value, higherIsBetter)).length;
  if (decision !== "pass" || broken === 0) return [];
  return [
    `${label} broke its limit of ${formatAmount(limit, unit)} in ${broken} of ${runs.length} runs, but not at their median.`,
  ];
}

function sliceNotes(metrics: ComparedMetric[], limits: CheckedLimit[], { requests }: Run): string[] {
  const clipped = metrics.filter(
    ({ baseline, candidate, change }) => Math.abs(candidate.value / baseline.value - 1 - change) > 0.005,
  );
  return [
    clipped.length > 0 &&
      `Outlying slices count in full in each side's ${listed(clipped.map(({ label }) => label))}, but not in the change.`,
    limits.length > 0 &&
      requests.completed < SAMPLES_NEEDED.p99 &&
      `The limits were checked on only ${counted(requests.completed, "request")}.`,
  ].filter((note) => note !== false);
}

function outlierNotes(side: "baseline" | "candidate", metrics: ComparedMetric[], runs: Run[]): string[] {
  return runs.flatMap((run, place) => {
    const labels = metrics.filter((metric) => metric[side].setAside.includes(place)).map(({ label }) => label);
    return labels.length === 0 ? [] : `Set aside for ${listed(labels)}, as an outlier or its partner: ${run.source}.`;
  });
}

function designNotes(baseline: Run[], candidate: Run[], metrics: ComparedMetric[]): string[] {
  const [{ settings }] = candidate as [Run];
  const isScheduled = ((settings.load as LoadPattern | undefined)?.kind ?? "concurrency") !== "concurrency";
  const lone = baseline.length === 1 ? "baseline" : "candidate";
  return [
    (baseline.length === 1) !== (candidate.length === 1) &&
      `The ${lone} has one run, so its noise is taken to be the other side's.`,
    isScheduled &&
      metrics.some(({ higherIsBetter }) => higherIsBetter) &&
      "Requests came on a schedule, so throughput shows a slowdown only once the server falls behind.",
  ].filter((note) => note !== false);
}

/** A result has no settings if `report` made it from records that had lost their first line. */
interface WorkloadSettings {
  dataset?: string;
  maxTokens?: number | null;
  durationS?: number | null;
  concurrency?: number;
  numPrompts?: number | null;
  load?: LoadPattern;
  multiTurn?: boolean;
  sliced?: boolean;
}

export function describeWorkload({ settings, requests }: Run): string {
  const { dataset, maxTokens, durationS, concurrency, numPrompts, load, multiTurn, sliced } =
    settings as WorkloadSettings;
  const parts = [
    dataset,
    describeAnswers(maxTokens),
    durationS && !sliced ? `${durationS} s` : counted(requests.sent, "request"),
    concurrency && describeConcurrency(concurrency, numPrompts ?? Infinity),
    load && load.kind !== "concurrency" && describeLoadPattern(load, multiTurn),
  ];
  return parts.filter(Boolean).join(", ");
}

function describeSide({ name, runs }: Runs): Side {
  const [label, ...others] = new Set(runs.map(({ settings }) => givenLabel(settings)));
  return { name: label && others.length === 0 ? `${label}, ${name}` : name, runs: runs.length };
}

/** With no baseline, only the limits are checked. Throws an `InputError` where the runs can't be compared. */
export function compareRuns(
  baseline: Runs | undefined,
  candidate: Runs,
  options: CompareOptions,
  slices?: Slicing,
): Comparison {
  const [before, after] = [baseline?.runs ?? [], candidate.runs];
  checkComparable([...before, ...after], options.strict ?? false);
  checkMetricsPresent(after, options);
  const limits = (options.limits ?? []).map((limit) => checkLimit(limit, after));
  const agreement = compareAgreement(before, after);
  const unfair = listUnfairness(before, after, limits.length > 0, agreement !== undefined);
  const best: Decision = unfair.length > 0 ? "inconclusive" : "pass";
  const metrics = (baseline ? compareMetrics(before, after, options) : []).map((metric) =>
    best === "pass"
      ? metric
      : { ...metric, decision: worstDecision([best, metric.decision]), runsToSettle: null, faster: false },
  );
  const judged = {
    decision: worstDecision([
      best,
      ...[...metrics, ...limits, ...(agreement ? [agreement] : [])].map(({ decision }) => decision),
    ]),
    threshold: options.threshold,
    confidence: CONFIDENCE,
    interleaved: slices !== undefined || areInterleaved(before, after),
    ...(slices && { slices }),
    workload: describeWorkload(after[0] as Run),
    baseline: baseline ? describeSide(baseline) : null,
    candidate: describeSide(candidate),
    figures: metrics,
    limits,
    ...(agreement && { agreement }),
    unfair,
    notes: [
      ...(baseline ? [...notesOnPair(before, after), ...designNotes(before, after, metrics)] : []),
      ...noteUnevenVerification([...before, ...after]),
      ...notesOnSide("baseline", before),
      ...notesOnSide("candidate", after),
      ...outlierNotes("baseline", metrics, before),
      ...outlierNotes("candidate", metrics, after),
      ...limits.flatMap(limitNotes),
      ...(slices ? sliceNotes(metrics, limits, after[0] as Run) : []),
    ],
  };
  return { schema: 1, kind: "comparison", summary: summarize(judged), ...judged };
}
