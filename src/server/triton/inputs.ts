import { describeValue } from "../../errors.ts";
import { elementCount, type LazyTensor } from "../../protocols/triton/tensors.ts";
import { ApiError, invalidParam } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { createCamelCaseCheck, refuseUnsupported } from "../unsupported.ts";
import { INPUTS, type InputName, REQUIRED } from "./model.ts";

type ValueOf<Type> = Type extends "BYTES" ? string : Type extends "BOOL" ? boolean : number;

const TABLE = "prompt_embedding_table";

/** An embedding table. `width` is undefined if the client sent a flat list. */
interface Table {
  values: number[];
  width: number | undefined;
}

/** One prompt's inputs. A list input is an array, and any other input is a scalar. */
export type Row = {
  [Name in InputName]?: (typeof INPUTS)[Name] extends readonly [infer Type, -1]
    ? ValueOf<Type>[]
    : Name extends typeof TABLE
      ? Table
      : ValueOf<(typeof INPUTS)[Name][0]>;
} & { text_input: string };

/** Inputs of Triton's LLM backends that this engine does not support. They are accepted if empty, 0 or false. */
const UNSUPPORTED = new RegExp(
  `^(${[
    "prompt_table_extra_ids?",
    "return_((context|generation)_logits|perf_metrics|kv_cache_reuse_stats|(cumulative_)?logprobs?)",
    "beam_search_diversity_rate|use_beam_search|early_stopping",
    "(runtime_)?top_p_(min|decay|reset_ids)|no_repeat_ngram_size|logit_bias|(top_)?logprobs",
    "embedding_bias|(bad|stop)_words_list|decoder_text_input|cache_salt",
    "(lora|guided|image|video|sampling)_\\w+|image",
  ].join("|")})$`,
);

/** These are ignored, because speculative decoding changes only the speed. */
const WITHOUT_EFFECT = ["num_draft_tokens", "use_draft_logits"];

/** What Triton's other LLM models call the same inputs. */
const SYNONYMS = new Map<string, InputName>([
  ["streaming", "stream"],
  ["stop", "stop_words"],
  ["n", "num_return_sequences"],
  ["runtime_top_k", "top_k"],
  ["runtime_top_p", "top_p"],
  ["len_penalty", "length_penalty"],
  // The names in transformers.
  ["max_new_tokens", "max_tokens"],
  ["min_new_tokens", "min_tokens"],
  ["num_beams", "beam_width"],
  ["eos_token_id", "end_id"],
]);

const MAX_ELEMENTS = LIMITS.sequences;

const refuseCamelCase = createCamelCaseCheck(Object.keys(INPUTS));

const isInput = (name: string): name is InputName => Object.hasOwn(INPUTS, name);

export type InputTensor = Omit<LazyTensor, "read"> & { read(): unknown[] };

/**
 * As in Triton, a field that names an input is that input, and any other field is a parameter. A parameter that would
 * change another server's output is rejected. The rest are ignored, because clients send many that do not affect the
 * model.
 */
function readFieldInputs(fields: [string, unknown][]): InputTensor[] {
  return fields.flatMap(([key, value]) => {
    const name = SYNONYMS.get(key) ?? key;
    if (value === null) return [];
    if (!isInput(name) && !UNSUPPORTED.test(name)) {
      if (name === "do_sample")
        throw invalidParam(name, "is not supported. Give top_k 1 for greedy, or top_p to sample");
      refuseCamelCase({ [name]: value });
      refuseUnsupported({ [name]: value });
      return [];
    }
    const elements = Array.isArray(value) ? flatten(value) : [value];
    const shape = name === TABLE && Array.isArray(value) ? tableShape(value) : [elements.length];
    return [{ name, datatype: "", shape, read: () => elements }];
  });
}

/** `Array.prototype.flat` is several times slower, which shows on an embedding table. */
export function flatten(values: unknown[], depth = 1, into: unknown[] = []): unknown[] {
  for (const value of values) {
    if (depth > 0 && Array.isArray(value)) flatten(value, depth - 1, into);
    else into.push(value);
  }
  return into;
}

function tableShape(rows: unknown[]): number[] {
  const widths = new Set(rows.map((row) => (Array.isArray(row) ? row.length : undefined)));
  if (widths.size > 1) throw invalidParam(TABLE, "has rows of different lengths");
  return [rows.length, ...widths].filter((size) => size !== undefined);
}

/**
 * Checks a request's tensors and fields, and splits them into one row per prompt. An input with one row applies to all
 * prompts.
 */
export function readRows(tensors: InputTensor[], fields: [string, unknown][]): Row[] {
  const inputs = new Map<InputName, unknown[]>();
  for (const given of [...tensors, ...readFieldInputs(fields)]) {
    const name = SYNONYMS.get(given.name) ?? given.name;
    if (!isInput(name)) checkIgnorable(given);
    else if (inputs.has(name)) throw invalidParam(name, "is given twice. Give it once");
    else inputs.set(name, name === TABLE ? splitTables(given) : splitRows(name, given));
  }
  for (const name of REQUIRED)
    if (!inputs.has(name as InputName)) throw invalidParam(name, "is missing, and is required");

  const prompts = inputs.get("text_input") as unknown[];
  for (const [name, { length }] of inputs) {
    if (length !== 1 && length !== prompts.length) {
      throw invalidParam(name, `has ${length} rows, and text_input has ${prompts.length}. Give as many, or one`);
    }
  }
  const [table] = (inputs.get(TABLE) ?? []) as Table[];
  checkTableSize(prompts.length * (table?.values.length ?? 0));
  return prompts.map(
    (_, row) => Object.fromEntries([...inputs].map(([name, rows]) => [name, rows[row % rows.length]])) as Row,
  );
}

/** Rejects Triton's shared memory and classification extensions, which this server lacks. */
export function checkTensorParameters(tensors: { name: string; parameters?: object | null | undefined }[]): void {
  for (const { name, parameters } of tensors) {
    const asked = ["shared_memory_region", "classification"].find((key) => key in (parameters ?? {}));
    if (asked)
      throw invalidParam(name.slice(0, 100), `has the parameter ${asked}, which is not supported. Leave it out`);
  }
}

function checkIgnorable(given: InputTensor): void {
  const { name } = given;
  if (WITHOUT_EFFECT.includes(name)) return;
  if (!UNSUPPORTED.test(name)) {
    throw new ApiError("invalid", `There is no input ${describeValue(name)}. The model's metadata lists its inputs.`);
  }
  const count = elementCount(given);
  if (count === 0 || (count <= MAX_ELEMENTS && !given.read().some(Boolean))) return;
  throw invalidParam(name.slice(0, 100), "is not supported. Leave it out");
}

function checkTableSize(values: number): void {
  if (values <= LIMITS.embeddingValues) return;
  throw invalidParam(TABLE, `comes to ${values} values for all prompts, and the limit is ${LIMITS.embeddingValues}`);
}

/** The first axis is the batch only if there are three axes. The engine checks the values. */
function splitTables(given: InputTensor): Table[] {
  const { shape } = given;
  const count = elementCount(given);
  const tables = shape.length > 2 && count > 0 ? (shape[0] as number) : 1;
  if (shape.length > 3 || tables > MAX_ELEMENTS)
    throw invalidParam(TABLE, `has the shape [${shape}]. Give [prompts, rows, hidden size]`);
  checkTableSize(count);
  const values = count === 0 ? [] : (given.read() as number[]);
  const size = count / tables;
  const width = shape.length > 1 ? shape.at(-1) : undefined;
  return Array.from({ length: tables }, (_, at) => ({
    values: tables === 1 ? values : values.slice(at * size, (at + 1) * size),
    width,
  }));
}

const KINDS = { string: "text", boolean: "true or false", number: "a number" };

/** Any numeric datatype is accepted, because TensorRT-LLM's have changed between versions. */
function splitRows(name: InputName, given: InputTensor): unknown[] {
  const [datatype, size] = INPUTS[name];
  const count = elementCount(given);
  const rows = given.shape.length > 1 ? (given.shape[0] as number) : 1;
  if (Math.max(count, rows) > MAX_ELEMENTS)
    throw invalidParam(name, `has the shape [${given.shape}], and the limit is ${MAX_ELEMENTS} elements`);
  if (rows === 0 || (size === 1 && count !== rows)) {
    throw invalidParam(
      name,
      `has the shape [${given.shape}], but takes ${size === 1 ? "one value" : "a list"} for each prompt`,
    );
  }
  const elements = given.read();
  const kind = datatype === "BYTES" ? "string" : datatype === "BOOL" ? "boolean" : "number";
  const wrong = elements.findIndex((element) => typeof element !== kind);
  if (wrong >= 0) throw invalidParam(name, `must be ${KINDS[kind]}, not ${describeValue(elements[wrong])}`);
  const width = count / rows;
  return size === 1
    ? elements
    : Array.from({ length: rows }, (_, row) => elements.slice(row * width, (row + 1) * width));
}
