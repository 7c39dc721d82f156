import { type Command, InvalidArgumentError } from "commander";
import { type Limit, METRIC_HELP, type Metric, metricNamed } from "../../bench/compare/metrics.ts";
import { boundsIn } from "./slo.ts";
import { numberWhere, oneOf } from "./values.ts";

const DEFAULT_THRESHOLD = 0.05;
const INCONCLUSIVE_OUTCOMES = ["fail", "pass"] as const;

export interface GateFlags {
  threshold?: number;
  metrics?: Metric[];
  limit?: Limit[];
  inconclusive?: (typeof INCONCLUSIVE_OUTCOMES)[number];
  strict?: boolean;
}

function threshold(text: string): number {
  const isPercent = text.endsWith("%");
  const percentage = numberWhere(
    "a percentage from 0 to under 100, like 5 or 5%",
    (value) => value >= 0 && value < 100,
  );
  const value = percentage(text.replace(/%$/, "").trim());
  if (isPercent || value === 0 || value >= 1) return value / 100;
  throw new InvalidArgumentError(
    `It could mean ${value}% or ${Number((100 * value).toPrecision(12))}%. Write one of them.`,
  );
}

function metrics(text: string, earlier: Metric[] = []): Metric[] {
  const named = text
    .toLowerCase()
    .trim()
    .split(/[\s,]+/)
    .map((name) => metricNamed(name, "p50"));
  if (named.every((metric) => metric !== undefined)) return [...new Set([...earlier, ...named])];
  throw new InvalidArgumentError(`Each must be ${METRIC_HELP}.`);
}

function limits(text: string, earlier: Limit[] = []): Limit[] {
  const all = [...earlier];
  for (const { name, value, isTime, sign } of boundsIn(text)) {
    const metric = metricNamed(name, "p99");
    if (!metric || !(value > 0) || (isTime && metric.higherIsBetter)) {
      throw new InvalidArgumentError(
        `It must be limits above 0, like ttft.p99:500,e2e.p50:10s,throughput:1000. Each is on ${METRIC_HELP}.`,
      );
    }
    const way = metric.higherIsBetter ? ">" : "<";
    if ((sign ?? way) !== way)
      throw new InvalidArgumentError(`A limit on ${name} goes the other way: ${name}${way}${value}.`);
    if (all.some((limit) => limit.metric === metric)) throw new InvalidArgumentError(`It limits ${metric.name} twice.`);
    all.push({ metric, value });
  }
  return all;
}

/** A side that says where its port goes is a command, which starts a server. */
export function namesCommand(side: string): boolean {
  return side.includes("{port}");
}

export function parseGateFlags({ threshold = DEFAULT_THRESHOLD, metrics, limit, strict }: GateFlags) {
  return { threshold, metrics, limits: limit, strict };
}

export function addGateFlags(command: Command): void {
  command
    .optionsGroup("Gate:")
    .option(
      "--threshold <percent>",
      `how much worse a metric may get (default: ${100 * DEFAULT_THRESHOLD}%)`,
      threshold,
    )
    .option("--metrics <names>", "metrics to judge, like rps,ttft.p99 (default: throughput,ttft.p50,tpot.p50)", metrics)
    .option("--limit <limits>", "bounds on the candidate, like ttft.p99:500,throughput:1000; latency in ms", limits)
    .option(
      "--inconclusive <outcome>",
      "fail (exit 1) or pass (exit 0), in place of exit 3",
      oneOf(INCONCLUSIVE_OUTCOMES),
    )
    .option("--strict", "refuse suspect runs, as well as invalid ones");
}
