import type { EngineRequest, PromptOptions } from "../engine/input-processor.ts";
import type { GenerationSettings, Prompt } from "../engine/types.ts";
import type { FieldNames } from "./api-error.ts";

/** Who asks, as the transport knows them. */
export interface Caller {
  /** For logs, such as `openai`. */
  protocol: string;
  id: string;
  /** The value of the `authorization` header or metadata. */
  authorization: string | undefined;
  /** Fires when the client has gone. Many requests may share one. */
  signal: AbortSignal;
}

export interface GenerationRequest {
  prompts: readonly Prompt[];
  /** The engine checks their types and ranges. */
  settings: GenerationSettings;
  /** Answers to each prompt; 1 by default. ResponseWriter `c` to prompt `p` has the index `p * choices + c`. */
  choices?: number;
  /** Hears of each prompt in turn, once it is tokenized and before any runs. It may lower `maxTokens`, or refuse. */
  onPrompt?(request: EngineRequest): void;
  /** What error messages call the engine's fields, where that is not their snake_case. */
  fieldNames?: FieldNames;
  promptOptions?: PromptOptions;
}
