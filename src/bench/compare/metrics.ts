// The metrics that a gate can judge, by the names that `--metrics` and `--limit` give them.
import { InputError } from "../../errors.ts";
import { LATENCIES, LATENCY_LABELS } from "../report/latencies.ts";
import { STATISTICS } from "../report/samples.ts";
import type { Measurements, Run } from "./runs.ts";
import type { MetricName } from "./types.ts";

export interface Metric extends MetricName {
  /** Undefined where the run has no such metric. */
  read(run: Measurements): number | undefined;
}

export interface Limit {
  metric: Metric;
  value: number;
}

export interface CompareOptions {
  threshold: number;
  metrics?: Metric[] | undefined;
  limits?: Limit[] | undefined;
  /** Refuse suspect runs too. */
  strict?: boolean | undefined;
}

const RATES = [
  { name: "throughput", label: "Output throughput", unit: "tokens/s", key: "outputTokensPerS" },
  { name: "total-throughput", label: "Total throughput", unit: "tokens/s", key: "totalTokensPerS" },
  { name: "rps", label: "Request throughput", unit: "requests/s", key: "rps" },
] as const;

/** vLLM's spellings. */
const SYNONYMS = new Map([
  ["e2el", "e2e"],
  ["median", "p50"],
]);

const METRICS: Metric[] = [
  ...RATES.map(({ key, ...names }) => ({
    ...names,
    higherIsBetter: true,
    read: (run: Measurements) => run[key] ?? undefined,
  })),
  ...LATENCIES.flatMap((name) =>
    STATISTICS.map((statistic) => ({
      name: `${name}.${statistic}`,
      label: `${LATENCY_LABELS[name]} ${statistic}`,
      unit: "ms",
      higherIsBetter: false,
      read: (run: Measurements) => run[`${name}Ms`]?.[statistic],
    })),
  ),
];

export const METRIC_HELP = `${RATES.map(({ name }) => name).join(", ")}, or ttft, tpot, itl or e2e with a statistic, as in ttft.p99 (${STATISTICS.join(", ")})`;

/** Takes `ttft.p99`, `ttft_p99` or `p99_ttft`. A latency with no statistic gets `statistic`. */
export function metricNamed(text: string, statistic: "p50" | "p99"): Metric | undefined {
  const words = text.split(/[._-]/).map((word) => SYNONYMS.get(word) ?? word);
  const spellings = [text, words.join("."), words.toReversed().join("."), [...words, statistic].join(".")];
  return METRICS.find(({ name }) => spellings.includes(name));
}

/** A ratio needs a metric above 0. TPOT is 0 where whole answers arrive at once. */
export function hasMetric(metric: Metric, measurements: Measurements): boolean {
  return (metric.read(measurements) ?? 0) > 0;
}

export function missingMetric(metric: Metric, where: string, flag: string): InputError {
  return new InputError(
    `There is no ${metric.label} in ${where}, as when answers are not streamed or have one token. ` +
      `Name another metric in ${flag}.`,
  );
}

export function findRunWithout(metric: Metric, runs: Run[]): Run | undefined {
  return runs.find((run) => !hasMetric(metric, run));
}

/**
 * Throughput, TTFT and TPOT. End-to-end latency stands in where answers were not streamed, and requests a second where
 * there are no output tokens.
 */
export function chooseMetrics(isUsable: (metric: Metric) => boolean): Metric[] {
  const named = (name: string) => metricNamed(name, "p50") as Metric;
  const rate = isUsable(named("throughput")) ? named("throughput") : named("rps");
  const latencies = ["ttft", "tpot"].map(named).filter(isUsable);
  return [rate, ...latencies, ...(latencies.length < 2 ? [named("e2e")] : [])];
}

export function defaultMetrics(runs: Run[]): Metric[] {
  return chooseMetrics((metric) => !findRunWithout(metric, runs));
}

export function pickMetricName({ name, label, unit, higherIsBetter }: Metric): MetricName {
  return { name, label, unit, higherIsBetter };
}
