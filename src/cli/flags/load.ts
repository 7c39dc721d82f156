import { type Command, InvalidArgumentError, Option } from "commander";
import { DEFAULT_OUTPUT_TOKENS } from "../../bench/datasets/conversation.ts";
import type { Shard } from "../../bench/record.ts";
import { ARRIVALS, DEFAULT_SERVER_CONCURRENCY, type LoadOptions } from "../../bench/run/options.ts";
import { duration, integer, numberWhere, oneOf, parseDuration, seconds, seed, share } from "./values.ts";

const SERVER_DEFAULTS = { concurrency: DEFAULT_SERVER_CONCURRENCY, count: "twice the concurrency, or a whole file" };
const MAX_CONCURRENCY = 1_000_000;
const MAX_RATE = 1_000_000;
const MAX_STAGGER_S = 86_400;
/** A shard that came up a little late still joins in. Any further from now, and the time is a mistake. */
const START_RANGE_MS = { past: 60_000, ahead: 86_400_000 };

export interface LoadFlags extends LoadOptions {
  runs: number;
}

export const concurrency = integer(1, MAX_CONCURRENCY);
export const rate = numberWhere(`requests a second, above 0 and at most ${MAX_RATE}`, (r) => r > 0 && r <= MAX_RATE);
export const workers = integer(1, 256);

export function stagger(text: string): number {
  const value = parseDuration(text, "s");
  if (value >= 0 && value <= MAX_STAGGER_S) return value;
  throw new InvalidArgumentError(
    `It must be a number of seconds, from 0 to ${MAX_STAGGER_S}, or have a unit: 500ms or 5m.`,
  );
}

function thinkTime(text: string): LoadOptions["thinkTime"] {
  const ends = text.split("..");
  const [min = Number.NaN, max = min] = ends.map((end) => parseDuration(end, "s"));
  // In 100..500ms, the 100 would be seconds.
  const mixesUnits = new Set(ends.map((end) => /\d$/.test(end))).size > 1 && min > 0;
  if (ends.length <= 2 && !mixesUnits && min >= 0 && min <= max && Number.isFinite(max)) return [min, max];
  throw new InvalidArgumentError("It must be a time such as 500ms or 2s, or a range such as 1s..5s.");
}

function shard(text: string): Shard {
  const [, index, count] = (/^(\d{1,6})\/(\d{1,6})$/.exec(text) ?? []).map(Number);
  if (index !== undefined && count !== undefined && index < count) return { index, count };
  throw new InvalidArgumentError("It must be I/N with I from 0 to N-1, such as 0/4.");
}

function startTime(text: string): number {
  // Eleven digits of seconds would be after the year 2286.
  const unixMs = /^\d{1,10}(\.\d+)?$/.test(text) ? 1000 * Number(text) : /^\d+$/.test(text) ? Number(text) : undefined;
  const time = new Date(unixMs ?? (/^\d{4}-\d\d-\d\d[T ]\d/i.test(text) ? text : Number.NaN));
  const aheadMs = time.getTime() - Date.now();
  if (Number.isNaN(aheadMs)) throw new InvalidArgumentError("It must be Unix time, or like 2030-01-31T12:00:00Z.");
  if (aheadMs >= -START_RANGE_MS.past && aheadMs <= START_RANGE_MS.ahead) return time.getTime();
  throw new InvalidArgumentError(
    `It must be in the next 24 hours, but it is ${time.toISOString()}, and this clock says ${new Date().toISOString()}.`,
  );
}

/** `defaults` is for the help: what applies depends on the dataset and on other flags. */
export function addLoadFlags(command: Command, defaults = SERVER_DEFAULTS): void {
  const shape = numberWhere("a number from 0.01 to 1000", (value) => value >= 0.01 && value <= 1000);
  command
    .optionsGroup("Load:")
    .option(
      "-c, --concurrency <n>",
      `requests in flight (default: ${defaults.concurrency}; with a rate or a trace, no limit)`,
      concurrency,
    )
    .option("-n, --num-prompts <n>", `requests in all (default: ${defaults.count})`, integer(1))
    .option("--duration <s>", "start requests for this long, then wait for them", seconds)
    .option("--rate <r>", "start this many requests a second, however the server fares", rate)
    .option("--arrival <kind>", `the arrival process: ${ARRIVALS.join(", ")} (default: poisson)`, oneOf(ARRIVALS))
    .option("--burstiness <shape>", "of gamma arrivals: 1 is Poisson, less is burstier", shape)
    .option("--ramp-to <r>", "move the rate evenly to this by the end", rate)
    .addOption(
      new Option("--stagger <s>", "spread the clients' starts over this long (default: all at once)")
        .argParser(stagger)
        .conflicts("rate"),
    )
    .option(
      "--think-time <s>",
      "wait this long after each answer, such as 2s or 1s..5s (default: the dataset's own)",
      thinkTime,
    )
    .addOption(
      new Option("--max-think-time <s>", "shorten the dataset's longer waits between turns to this")
        .argParser(duration("s", { allowZero: true }))
        .conflicts("thinkTime"),
    )
    .option("--cancel-rate <share>", "hang up in the middle of this share of the answers, from 0 to 1", share)
    .option("--warmup <n>", "requests that each client sends before the clock starts", integer(0), 0)
    .option("--max-tokens <n>", `of each answer (default: the record's own, else ${DEFAULT_OUTPUT_TOKENS})`, integer(1))
    .option("--seed <n>", "picks the prompts, their lengths and their arrivals", seed, 0)
    .option("--runs <n>", "repeat the run, for llmbench compare to judge its noise", integer(1, 10_000), 1)
    .option("--shard <i/n>", "send part i of n, from 0; the other flags describe the whole load", shard)
    .addOption(
      new Option("--start-at <time>", "start at this Unix or ISO 8601 time, as all shards must")
        .argParser(startTime)
        .conflicts("runs"),
    );
}
