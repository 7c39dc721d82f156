// Which metrics slices can be judged on, and when there are enough of them.

import { mean } from "simple-statistics";
import { InputError } from "../../errors.ts";
import { SAMPLES_NEEDED } from "../report/samples.ts";
import {
  type CompareOptions,
  chooseMetrics,
  hasMetric,
  type Metric,
  missingMetric,
  pickMetricName,
} from "./metrics.ts";
import type { Measurements } from "./runs.ts";
import { isSettled, judgeSlices } from "./sequential.ts";
import type { ComparedMetric, Measured } from "./types.ts";

export type SlicePair = [baseline: Measurements, candidate: Measurements];

const TAIL = /\.(p9\d|max|min)$/;
/** A tail is made of rare requests. A slice has too few to show one, and the test discounts rare slices. */
export function refuseTailMetrics({ metrics = [] }: CompareOptions): void {
  const tail = metrics.find(({ name }) => TAIL.test(name));
  if (!tail) return;
  throw new InputError(
    `--max-time can't compare ${tail.name}, since a short slice has too few requests for it. Compare a rate, a mean ` +
      `or a median. Bound ${tail.name} with --limit, which takes all the requests, or use --runs in place of --max-time.`,
  );
}

function measure(runs: number[]): Measured {
  return { value: Math.exp(mean(runs.map(Math.log))), runs, setAside: [] };
}

function judgePairs(pairs: SlicePair[], options: CompareOptions) {
  // A slice may lack a metric by chance, as when its answers each came in one read.
  const pairsWith = (metric: Metric) => pairs.filter((pair) => pair.every((slice) => hasMetric(metric, slice)));
  const isUsable = (metric: Metric) => pairsWith(metric).length >= pairs.length / 2;
  const metrics = options.metrics ?? chooseMetrics(isUsable);
  return metrics.map((metric) => {
    if (!isUsable(metric)) throw missingMetric(metric, "most slices", "--metrics");
    const read = (side: 0 | 1) => pairsWith(metric).map((pair) => metric.read(pair[side]) as number);
    const [baseline, candidate] = [read(0), read(1)];
    const gate = { threshold: options.threshold, higherIsBetter: metric.higherIsBetter, metricCount: metrics.length };
    return { metric, baseline, candidate, ...judgeSlices(baseline, candidate, gate) };
  });
}

export function compareSlices(pairs: SlicePair[], options: CompareOptions): ComparedMetric[] {
  return judgePairs(pairs, options).map((judged) => ({
    ...pickMetricName(judged.metric),
    decision: judged.decision,
    baseline: measure(judged.baseline),
    candidate: measure(judged.candidate),
    change: judged.change,
    interval: judged.interval ?? null,
    runsToSettle: null,
    faster: judged.isFaster ?? false,
    slowSlices: judged.hasSlowSlices ?? false,
  }));
}

/** Whether to stop measuring. A pass also waits for enough requests to check a limit on a tail. */
export function isDecided(pairs: SlicePair[], options: CompareOptions): boolean {
  const changes = judgePairs(pairs, options);
  const completed = pairs.reduce((sum, [, candidate]) => sum + candidate.requests.completed, 0);
  const lacksRequests = options.limits?.some(({ metric }) => TAIL.test(metric.name)) && completed < SAMPLES_NEEDED.p99;
  return isSettled(changes) && !(lacksRequests && changes.every(({ decision }) => decision === "pass"));
}
