import { type Command, Option } from "commander";
import { InputError } from "../errors.ts";
import { exitingWith } from "./exit.ts";
import { copyFlags } from "./flags/copy.ts";
import { addDatasetFlags } from "./flags/dataset.ts";
import { addGateFlags } from "./flags/gate.ts";
import { addLoadFlags } from "./flags/load.ts";
import { refuseFlags } from "./flags/refuse.ts";
import { addKeepFlags } from "./flags/results.ts";
import { warnOfIdleSampling } from "./flags/sampling.ts";
import { addPromptFlags, addServerFlags } from "./flags/server.ts";
import { integer, namesServer, share } from "./flags/values.ts";
import type { AbFlags } from "./run/compare.ts";

/** Even, so that each side goes first as often. */
const DEFAULT_RUNS = 6;

const EXAMPLES = `
Examples:
  llmbench stress --url http://localhost:8000 -c 32 -n 128 --runs 5 --json baseline.json
  llmbench compare baseline.json candidate.json --threshold 5 --limit ttft.p99:500
  llmbench compare results/main results/branch --markdown summary.md --junit gate.xml
  llmbench compare http://localhost:8000 http://localhost:8001 -c 32 -n 128 --runs 10

Exit status: 0 pass, 1 a regression or a broken limit, 2 runs that can't be compared, 3 inconclusive.`;

function addAbFlags(command: Command): void {
  command
    .optionsGroup("With two URLs:")
    .addOption(
      new Option("--runs <n>", "runs a side, made in turns").argParser(integer(1, 10_000)).default(DEFAULT_RUNS),
    )
    .option("--candidate-model <name>", "where it is not the baseline's --model")
    .option("--max-error-rate <share>", "share of requests that may fail before a run is invalid", share, 0)
    .option("--save <folder>", "keep each run's result, in baseline/ and candidate/ there");
  addKeepFlags(command);
  copyFlags(command, addLoadFlags, ["--shard", "--start-at"]);
  copyFlags(command, addServerFlags, ["--url"]);
  addPromptFlags(command);
  addDatasetFlags(command);
}

export function addCompareCommand(program: Command): void {
  const command = program
    .command("compare")
    .summary("Say whether a change made it slower: the regression gate")
    .description("Judge a candidate against a baseline, by the noise between their runs")
    .argument("<baseline>", "a --json result, a folder of them, or a URL")
    .argument("[candidate]", "the same; without it, the first is only checked against --limit, or exported")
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
  const abFlags = copyFlags(command, addAbFlags).filter((name) => name !== "--no-save");

  command.action(
    exitingWith(async (first: string, second: string | undefined, flags: AbFlags) => {
      if (command.args.length > 2) {
        throw new InputError(
          `There are two sides, and ${command.args.length} were given. Put each side's results in a folder, and name the folders.`,
        );
      }
      if (second !== undefined && namesServer(first) && namesServer(second)) {
        warnOfIdleSampling(command);
        return (await import("./run/compare.ts")).compareUrls(first, second, flags);
      }
      if (namesServer(first) || namesServer(second ?? "")) {
        throw new InputError(
          "Give two URLs, or two saved results. To save a server's: llmbench stress --url URL --runs 5 --json FILE",
        );
      }
      refuseFlags(command, abFlags, "is for comparing two URLs, and saved results have already run. Drop it.");
      if (second === undefined) {
        if ([flags.limit, flags.vllmJson, flags.benchmarkAction].every((flag) => flag === undefined)) {
          throw new InputError(
            "The candidate is missing: llmbench compare BASELINE CANDIDATE. One result needs --limit.",
          );
        }
        refuseFlags(command, ["--threshold", "--inconclusive"], "needs both a baseline and a candidate.");
        if (flags.metrics && flags.benchmarkAction === undefined)
          throw new InputError("--metrics needs both a baseline and a candidate, or --benchmark-action.");
      }
      const { compareSaved } = await import("./run/compare.ts");
      return second === undefined ? compareSaved(undefined, first, flags) : compareSaved(first, second, flags);
    }),
  );
}
