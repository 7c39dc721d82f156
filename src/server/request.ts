import type { EngineRequest, PromptOptions } from "../engine/input-processor.ts";
import type { GenerationSettings, Prompt, StepLogprobs } from "../engine/types.ts";
import type { FieldNames } from "./api-error.ts";

/** The client of a request, as the transport sees it. */
export interface Caller {
  /** The protocol's name in logs, such as `openai`. */
  protocol: string;
  id: string;
  /** The value of the `authorization` header or metadata. */
  authorization: string | undefined;
  /** Fires, with an `ApiError`, when the client disconnects. Requests on one connection may share a signal. */
  signal: AbortSignal;
}

export interface GenerationRequest {
  prompts: readonly Prompt[];
  /** The engine checks their types and ranges. */
  settings: GenerationSettings;
  /** Choices per prompt; default 1. Choice `c` of prompt `p` has the index `p * choices + c`. */
  choices?: number;
  /** Called for each prompt once it is tokenized, before any prompt runs. It may lower `maxTokens`, or throw. */
  onPrompt?(request: EngineRequest): void;
  /** Called for each prompt that is scored, with a list that is complete by its first update. */
  onPromptLogprobs?(steps: readonly StepLogprobs[]): void;
  fieldNames?: FieldNames;
  promptOptions?: PromptOptions;
}

/** Clients send 64-bit seeds, and the engine's have 53 bits. */
export const narrowSeed = (seed: number | undefined) => seed && seed % Number.MAX_SAFE_INTEGER;
