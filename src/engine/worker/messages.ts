import type { Progress } from "../../progress.ts";
import type { MemoryPlan } from "../cache/sizing.ts";
import type { DynamicRope } from "../models/graph.ts";
import type { Vision } from "../models/vision.ts";
import type { CompiledGrammar } from "../sampling/grammar/compile.ts";
import type { DecodeResult } from "../scheduler/pixel-store.ts";
import type { RequestSpec } from "../scheduler/request.ts";
import type { SchedulerConfig, SchedulerStats } from "../scheduler/scheduler.ts";
import type { Vocabulary } from "../text/vocabulary.ts";
import type { EngineStats } from "../types.ts";
import type { StepReport } from "./step-report.ts";

/** Slots of the shared heartbeat. `PULSE` changes with each step and layer; `STEP_TOKENS` is 0 outside the executor. */
export const PULSE = 0;
export const STEP_TOKENS = 1;

export function createHeartbeat(): Int32Array {
  return new Int32Array(new SharedArrayBuffer(2 * Int32Array.BYTES_PER_ELEMENT));
}

export interface LoopSetup {
  scheduling: SchedulerConfig;
  /** Without one, requests produce no text. */
  vocabulary: Vocabulary | undefined;
  heartbeat: Int32Array;
  /** Whether the next step is scheduled and submitted while this one runs. */
  overlap: boolean;
}

export interface WorkerSetup extends Omit<LoopSetup, "vocabulary">, MemoryPlan {
  library: string;
  dynamicRope: DynamicRope | undefined;
  vision: Vision | undefined;
  threads: number;
  /** 0 without speculative decoding. */
  maxDraftTokens: number;
}

/** A request as the worker gets it: what the scheduler needs, and what the detokenizer needs. */
export interface WorkerRequest extends Omit<RequestSpec, "createConstraint"> {
  grammar?: CompiledGrammar | undefined;
  stop: readonly string[];
  /** False after a chat template, where the answer starts a text of its own. */
  continuesText: boolean;
  /** Whether the main thread splits the text into answer, reasoning and tool calls. */
  isParsed?: boolean | undefined;
}

/** To the worker, in arrays: all those of one tick together. */
export type Command =
  | { kind: "add"; request: WorkerRequest }
  | { kind: "abort"; id: number }
  | { kind: "pixels"; job: number; result: DecodeResult }
  | { kind: "warm-up"; grammar: CompiledGrammar }
  | { kind: "stats" }
  | { kind: "reset" }
  | { kind: "close" };

export interface Loaded {
  kernels: string;
  /** With the pool as it was allocated. */
  scheduling: SchedulerConfig;
}

/** Follows the `WorkerSetup`. `close` may come while the model is loading, and `run` only once it has loaded. */
export type StartCommand = { kind: "run"; vocabulary: Vocabulary | undefined } | { kind: "close" };

/** From the worker, until the model is loaded. */
export type StartMessage =
  | { kind: "booted" }
  | { kind: "progress"; progress: Progress }
  | ({ kind: "ready" } & Loaded)
  /** `cudaProblem` is its summary, if the GPU is at fault. */
  | { kind: "refused"; error: string; cudaProblem: string | undefined };

/** From the worker. Each `decode` gets one `pixels` command, even if it is cancelled. */
export type DecodeMessage =
  { kind: "decode"; job: number; id: number; image: number } | { kind: "cancel-decode"; job: number };

/** From the worker, afterwards. Each `stats` and `reset` command gets one `stats` message, in order. */
export type LoopMessage =
  | DecodeMessage
  | { kind: "report"; report: StepReport; stats: SchedulerStats }
  | { kind: "stats"; stats: EngineStats }
  | { kind: "failed"; error: string; report: StepReport | undefined };
