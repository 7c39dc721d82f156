import { type Command, InvalidArgumentError, Option } from "commander";
import type { SweepOptions } from "../../bench/run/sweep-plan.ts";
import type { Loads } from "../../bench/sweep/search.ts";
import { PERCENTILES } from "../../bench/sweep/types.ts";
import { concurrency, rate } from "./load.ts";
import { boundsIn, PRESET_NAMES, SLO_PRESETS, slo } from "./slo.ts";
import { integer, numberWhere, oneOf, seconds } from "./values.ts";

function loads(parse: (text: string) => number) {
  const each = (text: string) => {
    try {
      return parse(text.trim());
    } catch (error) {
      throw new InvalidArgumentError(
        `Give steps, as 1,2,4, or a range to search, as 1..64. "${text.trim()}" is no step. ${(error as Error).message}`,
      );
    }
  };
  return (text: string): Loads => {
    const [, low, high] = /^(.+?)\.\.(.+)$/.exec(text) ?? [];
    if (low !== undefined && high !== undefined) {
      const range = { from: each(low), to: each(high) };
      if (range.from < range.to) return range;
      throw new InvalidArgumentError("A range must rise, as 1..64 does.");
    }
    const steps = text
      .trim()
      .split(/[\s,]+/)
      .map(each);
    if (new Set(steps).size < steps.length) throw new InvalidArgumentError("It has a step twice.");
    return steps;
  };
}

function sloTarget(text: string, earlier?: SweepOptions["slo"]): SweepOptions["slo"] {
  const statistic = PERCENTILES.find((name) =>
    boundsIn(text).some((bound) => bound.name.split(/[._-]/).includes(name)),
  );
  if (statistic)
    throw new InvalidArgumentError(
      `All limits apply at one percentile, as in --slo ttft:500 --percentile ${statistic}.`,
    );
  const hasPreset = [...SLO_PRESETS.keys()].some((name) => text.toLowerCase().includes(name));
  return { limits: slo(text, earlier?.limits), hasPreset: hasPreset || (earlier?.hasPreset ?? false) };
}

export const percentile = (text: string) => oneOf(PERCENTILES)(text.replace(/^\d/, "p$&"));
export const pricePerHour = numberWhere("a number above 0, with no currency sign", (price) => price > 0);

export function addCostFlags(command: Command): void {
  const targetRate = numberWhere("requests a second, above 0 and at most 1e9", (value) => value > 0 && value <= 1e9);
  command
    .optionsGroup("Replicas and cost:")
    .option("--target-rate <r>", "count the replicas that serve this rate within the SLO; searches rates", targetRate)
    .option(
      "--price-per-hour <price>",
      "of one replica with all its GPUs, for the cost of a million tokens",
      pricePerHour,
    );
}

export function addStepFlags(command: Command): void {
  command
    .optionsGroup("Load:")
    .option("-c, --concurrency <loads>", "steps, as 1,2,4, or a range to search (default: 1..1024)", loads(concurrency))
    .option("--rate <loads>", "the same, in requests a second; -c is then one limit on those in flight", loads(rate))
    .option(
      "--slo <limits>",
      `find the most load within limits in ms, like ttft:500,tpot:50; or ${PRESET_NAMES}, which search rates`,
      sloTarget,
    )
    .option("--percentile <name>", `where the limits apply: ${PERCENTILES.join(", ")} (default: p99)`, percentile)
    .option(
      "-n, --num-prompts <n>",
      "requests in every run (default: short runs, and then long ones to confirm the answer)",
      integer(1),
    )
    .option("--max-time <duration>", "start no run that would end after this (default for a search: 1h)", seconds)
    .addOption(
      new Option("--stagger-each <s>", "spread the clients' starts over this long for each client")
        .argParser(seconds)
        .conflicts(["stagger", "rate"]),
    );
}
