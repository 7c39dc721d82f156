import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { messageOf } from "../errors.ts";

export type Metrics = Record<string, number>;

export interface Stage {
  name: string;
  /** Run in order. A line that one prints as a JSON object adds to the stage's metrics. */
  commands: string[][];
  limitS: number;
  /** Earlier stages that must have passed. */
  needs: string[];
  /** It runs as time allows, so running out of time is no failure. */
  optional?: boolean;
}

export interface StageResult {
  status: "passed" | "failed" | "out of time" | "not run";
  seconds: number;
  /** Those printed before a failure are kept. */
  metrics: Metrics;
  /** Why it did not pass, with the last lines that it printed. */
  why?: string[];
}

export interface RunOptions {
  env: NodeJS.ProcessEnv;
  /** Ends whatever runs, and starts nothing more. */
  signal: AbortSignal;
  onResult(stage: Stage, result: StageResult, log: string[]): void;
}

const KEPT_LINES = 30;

/** Throws unless it succeeds. */
async function runCommand(
  command: string[],
  env: NodeJS.ProcessEnv,
  signal: AbortSignal,
  onLine: (line: string) => void,
) {
  signal.throwIfAborted();
  const [program = "", ...args] = command;
  // In a group of its own, so that a build's compilers and a sanitizer's target end with it.
  const child = spawn(program, args, { env, detached: true, stdio: ["ignore", "pipe", "pipe"] });
  for (const input of [child.stdout, child.stderr]) createInterface({ input }).on("line", onLine);
  try {
    // Not waiting for the kill to take effect: a process that hangs in the driver may never end.
    const [status, killedBy] = await once(child, "close", { signal });
    if (status !== 0) throw new Error(`${command.join(" ")} ended with ${killedBy ?? `status ${status}`}`);
  } finally {
    if (signal.aborted && child.pid !== undefined) killGroup(child.pid);
    for (const output of [child.stdout, child.stderr]) output.destroy();
    child.unref();
  }
}

function killGroup(leader: number): void {
  try {
    process.kill(-leader, "SIGKILL");
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
  }
}

function parseMetrics(line: string): Metrics | undefined {
  try {
    return line.startsWith('{"') ? JSON.parse(line) : undefined;
  } catch {
    return undefined; // it stays in the log
  }
}

async function runStage(stage: Stage, { env, signal: whole }: RunOptions, log: string[]): Promise<StageResult> {
  const began = performance.now();
  const limit = AbortSignal.timeout(Math.ceil(1000 * stage.limitS));
  const signal = AbortSignal.any([whole, limit]);
  const metrics: Metrics = {};
  const onLine = (line: string) => {
    const printed = parseMetrics(line);
    if (printed) Object.assign(metrics, printed);
    else log.push(line);
  };
  const seconds = () => Math.round((performance.now() - began) / 100) / 10;
  try {
    for (const command of stage.commands) await runCommand(command, env, signal, onLine);
    return { status: "passed", seconds: seconds(), metrics };
  } catch (error) {
    const stopped = limit.aborted
      ? `it was stopped at its limit of ${stage.limitS} s`
      : "it was stopped with the check";
    const why = [signal.aborted ? stopped : messageOf(error), ...log.slice(-KEPT_LINES)];
    return { status: signal.aborted ? "out of time" : "failed", seconds: seconds(), metrics, why };
  }
}

/** Phases run in order, and a phase's stages side by side, each once those that it needs have passed. */
export async function runPhases(phases: Stage[][], options: RunOptions): Promise<void> {
  const passing = new Map<string, Promise<boolean>>();
  async function run(stage: Stage): Promise<boolean> {
    let obstacle: string | undefined;
    for (const need of stage.needs) if (!(await passing.get(need))) obstacle ??= `it needs ${need}`;
    if (options.signal.aborted) obstacle = "the check had ended";
    const log: string[] = [];
    const result: StageResult = obstacle
      ? { status: "not run", seconds: 0, metrics: {}, why: [obstacle] }
      : await runStage(stage, options, log);
    options.onResult(stage, result, log);
    return result.status === "passed";
  }
  for (const phase of phases) {
    for (const stage of phase) passing.set(stage.name, run(stage));
    await Promise.all(passing.values());
  }
}
