export type { ChatMessage, ImagePart, ImageSource, TextPart, Tool, ToolCall, ToolChoice } from "./engine/chat/types.ts";
export type { TokenLogprob } from "./engine/executor.ts";
export { pipeline } from "./engine/pipeline.ts";
export type {
  CallOptions,
  Choice,
  FinishReason,
  GenerationSettings,
  Pipeline,
  PipelineOptions,
  Prompt,
  Prompts,
  ResponseFormat,
  Result,
  StepLogprobs,
  Update,
} from "./engine/types.ts";
export { InputError } from "./errors.ts";
export type { Progress } from "./progress.ts";
