import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { sum } from "simple-statistics";
import { messageOf } from "../errors.ts";

export type Metrics = Record<string, number>;

export interface Stage {
  name: string;
  /** Run in order. A line that one prints as a JSON object adds to the stage's metrics. */
  commands: string[][];
  /** The time set aside for it. It may also use any time that later stages have not reserved. */
  budgetS: number;
  /** Earlier stages that must have passed. */
  needs: string[];
  /** Later stages are useless without it, so it may use their time too. */
  essential?: boolean;
  /** It runs as time allows: nothing is reserved for it, and running out of time is no failure. */
  optional?: boolean;
  /** A failure whose output matches this means that the machine cannot run the stage. */
  unsupportedIf?: RegExp;
}

export interface StageResult {
  status: "passed" | "failed" | "out of time" | "not run" | "unsupported";
  seconds: number;
  /** Those printed before a failure are kept. */
  metrics: Metrics;
  /** Why it did not pass, then its output around the first error, then its last lines. */
  why?: string[];
}

export interface RunOptions {
  env: NodeJS.ProcessEnv;
  /** The time limit of all phases together. */
  totalS: number;
  /** Ends whatever runs, and starts nothing more. */
  signal: AbortSignal;
  onLine(stage: Stage, line: string): void;
  onResult(stage: Stage, result: StageResult): void;
}

/** How the test harness, compute-sanitizer, the compilers, Node and Python start the report of an error. */
const ERROR_START = /^FAILED|^=+ (Invalid|Error|Program hit|Race|Barrier)|\b(fatal )?error\b.*:|Error:|^Traceback/;
const LINES_BEFORE_ERROR = 5;
const KEPT_LINES = 20;

/** Keeps a stage's first error and its last lines. After a sticky CUDA error, only the first names the cause. */
class Excerpt {
  readonly #first: string[] = [];
  #last: string[] = [];
  #omitted = 0;

  add(line: string): void {
    if (this.#first.length === 0 && ERROR_START.test(line)) {
      this.#first.push(...this.#last.slice(-LINES_BEFORE_ERROR), line);
      this.#last = [];
      this.#omitted = 0;
    } else if (this.#first.length > 0 && this.#first.length < KEPT_LINES) {
      this.#first.push(line);
    } else if (this.#last.push(line) > KEPT_LINES) {
      this.#last.shift();
      this.#omitted++;
    }
  }

  get lines(): string[] {
    return [...this.#first, ...(this.#omitted > 0 ? [`(${this.#omitted} more lines in the log)`] : []), ...this.#last];
  }
}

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

async function runStage(stage: Stage, limitS: number, options: RunOptions): Promise<StageResult> {
  const began = performance.now();
  const limit = AbortSignal.timeout(Math.ceil(1000 * limitS));
  const signal = AbortSignal.any([options.signal, limit]);
  const metrics: Metrics = {};
  const excerpt = new Excerpt();
  const onLine = (line: string) => {
    const printed = parseMetrics(line);
    if (printed) {
      Object.assign(metrics, printed);
    } else {
      excerpt.add(line);
      options.onLine(stage, line);
    }
  };
  const seconds = () => Math.round((performance.now() - began) / 100) / 10;
  try {
    for (const command of stage.commands) await runCommand(command, options.env, signal, onLine);
    return { status: "passed", seconds: seconds(), metrics };
  } catch (error) {
    const stopped = limit.aborted ? `it was stopped at its limit of ${Math.round(limitS)} s` : "it was interrupted";
    const why = [signal.aborted ? stopped : messageOf(error), ...excerpt.lines];
    const failure = why.some((line) => stage.unsupportedIf?.test(line)) ? "unsupported" : "failed";
    return { status: signal.aborted ? "out of time" : failure, seconds: seconds(), metrics, why };
  }
}

/** The time that these phases reserve: for each, the longest budget among its required stages. */
export function sumBudgets(phases: Stage[][]): number {
  return sum(phases.map((phase) => Math.max(0, ...phase.map(({ budgetS, optional }) => (optional ? 0 : budgetS)))));
}

/**
 * Runs the phases in order, and a phase's stages side by side. A slow stage may use the time that earlier ones saved,
 * but not the budgets of later ones, so that a hang costs only its own result.
 */
export async function runPhases(phases: Stage[][], options: RunOptions): Promise<void> {
  const deadline = performance.now() + 1000 * options.totalS;
  const passing = new Map<string, Promise<boolean>>();
  async function run(stage: Stage, reservedS: number): Promise<boolean> {
    let obstacle: string | undefined;
    for (const need of stage.needs) if (!(await passing.get(need))) obstacle ??= `it needs ${need}`;
    const leftS = (deadline - performance.now()) / 1000;
    if (options.signal.aborted || leftS <= 0) obstacle = "the check had ended";
    const limitS = stage.essential ? leftS : Math.min(leftS, Math.max(stage.budgetS, leftS - reservedS));
    const result: StageResult = obstacle
      ? { status: "not run", seconds: 0, metrics: {}, why: [obstacle] }
      : await runStage(stage, limitS, options);
    options.onResult(stage, result);
    return result.status === "passed";
  }
  for (const [index, phase] of phases.entries()) {
    for (const stage of phase) passing.set(stage.name, run(stage, sumBudgets(phases.slice(index + 1))));
    await Promise.all(passing.values());
  }
}
