import { type Fields, isObject } from "../../json.ts";

/** The fields that hold a time, and the milliseconds that a bare number in each counts. */
export const UNIT_MS = {
  // AIPerf and Mooncake. Azure, BurstGPT, Bailian and evalscope count seconds under the same name.
  timestamp: 1,
  timestamp_ms: 1,
  relative_timestamp: 1000, // GuideLLM
  arrived_at: 1000, // Vidur
  delay: 1, // AIPerf
  delay_ms: 1,
  think_time: 1000, // Weka
  requeue_delay: 1000, // GuideLLM
} as const;

/** What other tools and public datasets call each thing. The first name that a record has is used. */
export const NAMES = {
  messages: ["messages", "conversation", "conversations"],
  turns: ["turns"],
  /** Unlike `prompt` and `instruction`, these may be only the question, with its passage in `context`. */
  question: [
    ...["input", "question", "query", "text"],
    ...["text_input", "texts"], // AIPerf
    ...["content", "sentence"], // vLLM, GuideLLM and evalscope
  ],
  system: ["system", "system_prompt", "prefix"], // The last two are GuideLLM's.
  answer: ["output", "completion", "response", "answer"],
  documents: ["documents", "passages", "texts"], // evalscope
  images: [
    ...["image", "images"], // LLaVA and AIPerf
    "image_files", // vLLM
    ...["picture", "photo", "img"], // GuideLLM
  ],
  /** Media that a record names beside its prompt, and that llmbench does not read. */
  otherMedia: ["audio", "audios", "video", "videos"],
  /** A whole request inside the record. */
  body: [
    "body", // OpenAI's batches and evalscope
    "params", // Anthropic's batches
    "payload", // AIPerf
  ],
  /** Request fields to add. */
  extra: ["extra", "extra_body"], // AIPerf, and OpenAI's client
  inputTokens: [
    "input_length", // AIPerf, Mooncake and vLLM
    ...["prompt_tokens_count", "input_tokens_count"], // GuideLLM
    "num_prefill_tokens", // Vidur
    ...["ContextTokens", "Request tokens"], // Azure and BurstGPT
    ...["prompt_len", "input_len", "input_tokens", "prompt_tokens"],
  ],
  outputTokens: [
    ...["output_len", "output_length", "output_tokens"], // lmdeploy, AIPerf and vLLM
    ...["max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens"],
    ...["output_tokens_count", "completion_tokens_count"], // GuideLLM
    "completion_tokens", // evalscope
    "num_decode_tokens", // Vidur
    ...["GeneratedTokens", "Response tokens"], // Azure and BurstGPT
  ],
  session: ["session_id"], // AIPerf
  time: ["timestamp", "timestamp_ms", "relative_timestamp", "arrived_at"],
  /** Think time before this turn. */
  delay: ["delay", "delay_ms", "think_time"],
  /** Think time after this turn. */
  delayAfter: ["requeue_delay"],
} as const;

/** "Context Tokens", `context_tokens` and `ContextTokens` are one name. */
export function plainName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]/g, "");
}

/** An object's fields by their plain names, without those that are null. */
export function fieldsOf(value: unknown): Fields {
  const fields: Fields = Object.create(null);
  if (!isObject(value)) return fields;
  for (const name of Object.keys(value)) fields[plainName(name)] ??= value[name] ?? undefined;
  return fields;
}

export function firstOf(fields: Fields, names: readonly string[]): unknown {
  for (const name of names) if (fields[name] !== undefined) return fields[name];
  return undefined;
}

export function isBlank(value: unknown): boolean {
  return value === undefined || value === null || (typeof value === "string" && value.trim() === "");
}

const DECIMAL = /^\d+(\.\d*)?(e[+-]?\d+)?$/i;
/** A count is whole, so these marks can only group thousands. 4.000 may be 4 or 4,000, and is left unread. */
const GROUPED = /^[1-9]\d{0,2}([,.\s']\d{3})+$/;
const MAX_TOKENS = 2 ** 24;

/** NaN for anything but a number, or its plain spelling. */
export function numberIn(value: unknown): number {
  if (typeof value === "string") return DECIMAL.test(value.trim()) ? Number(value) : Number.NaN;
  return typeof value === "number" ? value : Number.NaN;
}

/** A length in tokens, which may be 0. */
export function lengthIn(cell: unknown): number | undefined {
  const value = typeof cell === "string" ? cell.normalize("NFKC").trim() : cell;
  const isGrouped = typeof value === "string" && GROUPED.test(value);
  if (isGrouped && /^\d+\.000$/.test(value)) return undefined;
  const length = numberIn(isGrouped ? value.replace(/\D/g, "") : value);
  return Number.isInteger(length) && length >= 0 && length <= MAX_TOKENS ? length : undefined;
}
