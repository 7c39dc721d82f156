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
    ...["image_url", "image_urls", "image_path", "image_paths"],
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

/** A field with such a plain name looks as if it shapes the load, so a run that does not use it says so. */
const SHAPES_LOAD =
  /tokens|.len(gth)?$|timestamp|delay|arriv|thinktime|interval|^(qps|rate|n|stream|model|headers|hashids|role|history|context)$|sessionid|lora|adapter|^(tool|functions?$|image|system)|schema|params$|^(prompt|text)\d/;

export function looksLikeLoad(name: string): boolean {
  return SHAPES_LOAD.test(plainName(name));
}

/** A large file spells the same few names in every record. */
const plainNames = new Map<string, string>();

/** "Context Tokens", `context_tokens` and `ContextTokens` are one name. */
export function plainName(name: string): string {
  let plain = plainNames.get(name);
  if (plain === undefined) {
    plain = name.toLowerCase().replace(/[\s_-]/g, "");
    if (plainNames.size < 1000 && name.length < 100) plainNames.set(name, plain);
  }
  return plain;
}

export type Field = [name: string, value: unknown];

/** A record's keys, found by any spelling. Most files repeat one list of keys, so each search is made only once. */
class Keys {
  readonly list: string[];
  readonly #byPlainName: Map<string, string>;
  readonly #found = new Map<string, string | null>();

  constructor(list: string[]) {
    this.list = list;
    this.#byPlainName = new Map(list.toReversed().map((key) => [plainName(key), key]));
  }

  find(name: string): string | undefined {
    let key = this.#found.get(name);
    if (key === undefined) {
      key = this.#byPlainName.get(plainName(name)) ?? null;
      this.#found.set(name, key);
    }
    return key ?? undefined;
  }
}

let lastKeys = new Keys([]);

/** A record's fields that are not null, found by any spelling. It remembers which were taken, to name the rest. */
export class RecordFields {
  readonly #record: Fields;
  readonly #keys: Keys;
  readonly #taken = new Set<string>();

  constructor(record: unknown) {
    this.#record = isObject(record) ? record : {};
    const list = Object.keys(this.#record).filter((key) => this.#record[key] != null);
    const isSame = list.length === lastKeys.list.length && list.every((key, at) => key === lastKeys.list[at]);
    if (!isSame) lastKeys = new Keys(list);
    this.#keys = lastKeys;
  }

  /** The first of `names` that the record has, with a value that `fits`. */
  find<Name extends string>(names: readonly Name[], fits?: (value: unknown) => boolean): Name | undefined {
    for (const name of names) if (this.#keys.find(name) !== undefined && (!fits || fits(this.peek(name)))) return name;
    return undefined;
  }

  peek(name: string | undefined): unknown {
    const key = name && this.#keys.find(name);
    return key === undefined ? undefined : this.#record[key];
  }

  take(name: string | undefined): unknown {
    const key = name && this.#keys.find(name);
    if (key !== undefined) this.#taken.add(key);
    return this.peek(name);
  }

  takeFirst(names: readonly string[], fits?: (value: unknown) => boolean): unknown {
    return this.take(this.find(names, fits));
  }

  /** The fields that were not taken, as the record spells them. */
  rest(): Field[] {
    return this.#keys.list.filter((key) => !this.#taken.has(key)).map((key) => [key, this.#record[key]]);
  }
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

export function isText(value: unknown): value is string {
  return typeof value === "string" && !isBlank(value);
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
