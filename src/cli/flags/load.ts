import { type Command, Option } from "commander";
import { integer, numberWhere, oneOf, seconds, seed } from "./values.ts";

const ARRIVALS = ["poisson", "constant", "gamma"] as const;
export const DEFAULT_CONCURRENCY = 16;
const MAX_CONCURRENCY = 1_000_000;
const MAX_RATE = 1_000_000;

export interface LoadFlags {
  concurrency?: number;
  numPrompts?: number;
  duration?: number;
  rate?: number;
  arrival?: (typeof ARRIVALS)[number];
  burstiness?: number;
  rampTo?: number;
  stagger?: number;
  warmup: number;
  workers?: number;
  seed: number;
}

export function addLoadFlags(command: Command): void {
  const rate = numberWhere(`requests a second, above 0 and at most ${MAX_RATE}`, (r) => r > 0 && r <= MAX_RATE);
  const shape = numberWhere("a number from 0.01 to 1000", (value) => value >= 0.01 && value <= 1000);
  command
    .optionsGroup("Load:")
    .option(
      "-c, --concurrency <n>",
      `requests in flight (default: ${DEFAULT_CONCURRENCY}; with a rate or a trace, no limit)`,
      integer(1, MAX_CONCURRENCY),
    )
    .option("-n, --num-prompts <n>", "requests in all (default: twice the concurrency, or a whole file)", integer(1))
    .option("--duration <s>", "start requests for this long, then wait for them", seconds)
    .option("--rate <r>", "start this many requests a second, however the server fares", rate)
    .option("--arrival <kind>", `gaps at a rate: ${ARRIVALS.join(", ")} (default: poisson)`, oneOf(ARRIVALS))
    .option("--burstiness <shape>", "of gamma gaps: 1 is Poisson, less is burstier", shape)
    .option("--ramp-to <r>", "move the rate evenly to this by the end", rate)
    .addOption(
      new Option("--stagger <s>", "spread the clients' starts over this long (default: all at once)")
        .argParser(numberWhere("a number of seconds, from 0 to 86400", (value) => value >= 0 && value <= 86_400))
        .conflicts("rate"),
    )
    .option("--warmup <n>", "requests that each client sends before the clock starts", integer(0), 0)
    .option("--workers <n>", "threads that send (default: by the load, up to half the cores)", integer(1, 256))
    .option("--seed <n>", "picks the prompts, their lengths and their arrivals", seed, 0);
}
