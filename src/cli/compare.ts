import { existsSync } from "node:fs";
import { type Command, Option } from "commander";
import { DEFAULT_SERVER_CONCURRENCY } from "../bench/run/options.ts";
import { namesServer } from "../bench/server-name.ts";
import { InputError } from "../errors.ts";
import { exitingWith } from "./exit.ts";
import { applyDefaults, copyFlags, refuseFlags } from "./flags/command.ts";
import { addDatasetFlags } from "./flags/dataset.ts";
import { addEngineFlags } from "./flags/engine.ts";
import { addGateFlags, namesCommand } from "./flags/gate.ts";
import { addLoadFlags } from "./flags/load.ts";
import { addKeepFlags } from "./flags/results.ts";
import { addSamplingFlags, ENGINE_SAMPLING, warnOfUnusedSampling } from "./flags/sampling.ts";
import { addPromptFlags, addServerFlags } from "./flags/server.ts";
import { integer, seconds, share, someText } from "./flags/values.ts";
import { addVerifyFlags } from "./flags/verify.ts";
import type { LiveCompareFlags } from "./run/compare.ts";

/** Even, so that each side goes first as often. */
const DEFAULT_RUNS = 6;
const DEFAULT_START_TIMEOUT_S = 600;

const EXAMPLES = `
Examples:
  llmbench compare http://localhost:8000 http://localhost:8001 --max-time 3m -c 8 --max-tokens 16
  llmbench compare "old/bin/vllm serve my/model --port {port}" "new/bin/vllm serve my/model --port {port}" --max-time 3m
  llmbench compare ../main . --engine my/model --max-time 3m -c 2 --dataset random:in=32,out=8
  llmbench compare --engine my/model --candidate-flags "--quantize int8" --max-time 3m -c 2 --max-tokens 8
  llmbench compare baseline.json candidate.json --threshold 5 --limit ttft.p99:500 --junit gate.xml

Exit status: 0 pass, 1 a regression or a broken limit, 2 runs that can't be compared, 3 inconclusive.`;

/** The names of the flags that only some kinds of side take. */
interface SideFlags {
  live: string[];
  server: string[];
  engine: string[];
}

function addMeasuringFlags(command: Command): void {
  command
    .optionsGroup("With two servers or engines:")
    .option(
      "--max-time <duration>",
      "alternate short slices until the decision is sure, for at most this long; -n is then a slice",
      seconds,
    )
    .addOption(
      new Option("--runs <n>", "without --max-time: whole runs a side, made in turns")
        .argParser(integer(1, 10_000))
        .default(DEFAULT_RUNS),
    )
    .option("--candidate-model <name>", "where it is not the baseline's model")
    .option("--engine <model>", "run this model in this process, on each side's build of the engine", someText)
    .option("--start-timeout <s>", "how long a command's server may take to start", seconds, DEFAULT_START_TIMEOUT_S)
    .option("--max-error-rate <share>", "share of requests that may fail before a run is invalid", share, 0)
    .option("--save <folder>", "keep each run's result, in baseline/ and candidate/ there");
  addKeepFlags(command);
  copyFlags(command, addLoadFlags, ["--shard", "--start-at"]);
  addPromptFlags(command);
  addDatasetFlags(command);
  addSamplingFlags(command, {});
  addVerifyFlags(command);
}

function addSideEngineFlags(command: Command): void {
  command
    .optionsGroup("Engine:")
    .option("--baseline-flags <flags>", 'engine flags for the baseline alone, like "--threads 4"')
    .option("--candidate-flags <flags>", "engine flags for the candidate alone");
  addEngineFlags(command, "the concurrency");
}

function addSideFlags(command: Command): SideFlags {
  const shared = copyFlags(command, addMeasuringFlags).filter((name) => name !== "--no-save");
  const server = copyFlags(command, addServerFlags, ["--url"]);
  const engine = copyFlags(command, addSideEngineFlags);
  return {
    live: [...shared, ...server, ...engine],
    server: [...server.filter((name) => name !== "--tokenizer"), "--prompt", "--inputs-per-request"],
    engine,
  };
}

const isLive = (side: string) => namesCommand(side) || namesServer(side);

function checkLiveFlags(command: Command, { engine, maxTime }: LiveCompareFlags, only: SideFlags): void {
  if (engine === undefined)
    refuseFlags(command, only.engine, "sets up an engine in this process, not a server. Drop it.");
  else {
    refuseFlags(command, only.server, "is for a server, not for --engine. Drop it.");
    if (command.args.some(isLive))
      throw new InputError(
        "With --engine, a side is a folder that llmbench is built in. Drop --engine to compare servers.",
      );
    applyDefaults(command, ENGINE_SAMPLING);
    if (!command.getOptionValue("rate")) applyDefaults(command, { concurrency: DEFAULT_SERVER_CONCURRENCY });
  }
  if (!command.args.some(namesCommand))
    refuseFlags(command, ["--start-timeout"], "is for a side that is a command. Drop it.");
  if (maxTime !== undefined) {
    refuseFlags(
      command,
      ["--runs", "--duration"],
      "can't go with --max-time, which decides how long to measure. Drop one.",
    );
    refuseFlags(
      command,
      ["--rate", "--stagger"],
      "needs whole runs: a slice is too short for a schedule. Use -c, or --runs in place of --max-time.",
    );
  }
  warnOfUnusedSampling(command);
}

function checkSavedFlags(command: Command, flags: LiveCompareFlags, only: SideFlags): void {
  if (command.args.some((side) => /\s--?\w/.test(side) && !existsSync(side) && !namesCommand(side)))
    throw new InputError("A server's command must say where its port goes, as in --port {port}.");
  if (command.args.some(isLive)) {
    throw new InputError(
      "Give two servers, or two saved results. To save a server's: llmbench stress --url URL --runs 5 --json FILE",
    );
  }
  refuseFlags(command, ["--verify"], "needs live sides. Results that were saved with it are compared by it anyway.");
  refuseFlags(
    command,
    only.live,
    "is for comparing two servers, or two builds with --engine MODEL. Saved results have already run.",
  );
  if (command.args.length === 2) return;
  if ([flags.limit, flags.vllmJson, flags.benchmarkAction].every((flag) => flag === undefined))
    throw new InputError("The candidate is missing: llmbench compare BASELINE CANDIDATE. One result needs --limit.");
  refuseFlags(command, ["--threshold", "--inconclusive"], "needs both a baseline and a candidate.");
  if (flags.metrics && flags.benchmarkAction === undefined)
    throw new InputError("--metrics needs both a baseline and a candidate, or --benchmark-action.");
}

export function addCompareCommand(program: Command): void {
  const command = program
    .command("compare")
    .summary("Say whether a change made it slower: the regression gate")
    .description("Judge a candidate against a baseline, allowing for the noise between their runs")
    .usage("<baseline> <candidate> [options]")
    .argument(
      "[baseline]",
      "a URL, a command with {port} that starts a server, a --json result, or a folder of results",
    )
    .argument("[candidate]", "the same. With --engine, each is a checkout or install of llmbench (default: this one)")
    .allowExcessArguments()
    .addHelpText("after", EXAMPLES);
  addGateFlags(command);
  command
    .optionsGroup("Results:")
    .option("--json <file>", "the whole comparison")
    .option("--html <file>", "a page with the intervals and each run, which works offline")
    .option("--markdown <file>", "for a job summary or a pull request")
    .option("--junit <file>", "a test for each metric and limit")
    .option("--vllm-json <file>", "the candidate, in the keys of vllm bench serve")
    .option("--benchmark-action <file>", "the candidate, for github-action-benchmark's customSmallerIsBetter");
  const only = addSideFlags(command);

  command.action(
    exitingWith(async (first: string | undefined, second: string | undefined, flags: LiveCompareFlags) => {
      if (command.args.length > 2) {
        throw new InputError(
          `There are two sides, and ${command.args.length} were given. Put each side's results in a folder, and name ` +
            "the folders. A command goes in quotes.",
        );
      }
      if (flags.engine !== undefined || (second !== undefined && command.args.every(isLive))) {
        checkLiveFlags(command, flags, only);
        const { compareLiveSides } = await import("./run/compare.ts");
        return compareLiveSides({ baseline: first, candidate: second }, command.opts<LiveCompareFlags>());
      }
      if (first === undefined) throw new InputError("Name the sides: llmbench compare BASELINE CANDIDATE.");
      checkSavedFlags(command, flags, only);
      const { compareSaved } = await import("./run/compare.ts");
      return second === undefined ? compareSaved(undefined, first, flags) : compareSaved(first, second, flags);
    }),
  );
}
