// Comparing two live servers. They take turns in the order ABBA, so that drift in the machine affects both alike.
import { messageOf } from "../../errors.ts";
import { checkComparable } from "../compare/comparability.ts";
import { type CompareOptions, checkMetricsPresent, compareRuns } from "../compare/compare.ts";
import { parseRun, type Run, type Runs } from "../compare/runs.ts";
import type { Comparison } from "../compare/types.ts";
import { throughputText } from "../report/text.ts";
import { type RunResult, toJsonResult } from "../saved/run-result.ts";
import { publicUrl } from "../targets/secrets.ts";
import { parseEndpoint } from "./endpoint.ts";
import type { Monitor } from "./monitor.ts";
import type { RunOptions, ServerBenchmarkOptions } from "./options.ts";
import { type Benchmark, type RunListener, runBenchmark } from "./run.ts";
import { openServerBenchmark } from "./server.ts";

export type Role = "baseline" | "candidate";

/** Receives each run as it goes, so that it can be saved at once. `turn` counts from 1. */
export interface ComparisonListener {
  beginRun(role: Role): RunListener;
  endRun(role: Role, turn: number, result: RunResult): void;
}

export interface ServerComparisonOptions {
  servers: Record<Role, ServerBenchmarkOptions>;
  run: RunOptions;
  /** How many runs each side gets. */
  runs: number;
  gate: CompareOptions;
  listener: ComparisonListener;
}

interface Side extends Runs {
  role: Role;
  benchmark?: Benchmark;
}

async function openSide({ role, name }: Side, options: ServerBenchmarkOptions, monitor: Monitor): Promise<Benchmark> {
  try {
    return await openServerBenchmark(options, monitor);
  } catch (error) {
    if (error instanceof Error) error.message = `The ${role}, ${name}: ${error.message}`;
    throw error;
  }
}

/** Checks each run as it ends, so that one which cannot be compared stops the turns at once. */
async function takeTurns(sides: Side[], options: ServerComparisonOptions, monitor: Monitor): Promise<void> {
  for (let turn = 1; turn <= options.runs; turn++) {
    for (const { role, benchmark, runs } of turn % 2 === 1 ? sides : sides.toReversed()) {
      const ended = await runBenchmark(benchmark as Benchmark, options.run, monitor, options.listener.beginRun(role));
      options.listener.endRun(role, turn, ended);
      const result = toJsonResult(ended);
      if (result.interrupted) return;
      monitor.info(`Run ${turn} of ${options.runs}, ${role}: ${throughputText(result)}, ${result.verdict}`);

      const run = parseRun(result, `run ${turn} of the ${role}`);
      try {
        checkComparable([...sides.flatMap((side) => side.runs.slice(0, 1)), run], options.gate.strict ?? false);
      } catch (error) {
        // A run that went wrong is a failure, not bad input.
        throw result.verdict === "valid" ? error : new Error(messageOf(error));
      }
      checkMetricsPresent([run], options.gate);
      runs.push(run);
    }
  }
}

/** After Ctrl-C it compares the pairs of runs that finished, and gives undefined if there are none. */
export async function compareServers(
  options: ServerComparisonOptions,
  monitor: Monitor,
): Promise<{ comparison: Comparison; candidate: Run[] } | undefined> {
  const { servers } = options;
  const createSide = (role: Role): Side => ({ role, name: publicUrl(parseEndpoint(servers[role]).url), runs: [] });
  const [baseline, candidate] = [createSide("baseline"), createSide("candidate")];
  const sides = [baseline, candidate];
  try {
    for (const side of sides) side.benchmark = await openSide(side, servers[side.role], monitor);
    await takeTurns(sides, options, monitor);
  } finally {
    await Promise.all(sides.map(({ benchmark }) => benchmark?.close()));
  }
  const pairs = Math.min(baseline.runs.length, candidate.runs.length);
  if (pairs < options.runs) monitor.warn(`Interrupted, with ${pairs} of ${options.runs} runs a side made.`);
  if (pairs === 0) return undefined;
  for (const { runs } of sides) runs.length = pairs;
  return { comparison: compareRuns(baseline, candidate, options.gate), candidate: candidate.runs };
}
