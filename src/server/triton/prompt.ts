import { checkTokenIds } from "../../engine/settings.ts";
import type { GenerationSettings, Prompt } from "../../engine/types.ts";
import { invalidParam } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { narrowSeed } from "../request.ts";
import type { Service } from "../service.ts";
import type { Row } from "./inputs.ts";

/** The value of `end_id` or `pad_id` that means no token. */
const NO_TOKEN = -1;

/** Converts one row of a request to a prompt, with the meanings that TensorRT-LLM gives its inputs. */
export async function toPrompt(row: Row, service: Service, tokenizeWord: WordTokenizer): Promise<Prompt> {
  const { beam_width: beams = 1, bad_words: badWords = [], end_id: endId, stop_token_ids: stopIds = [] } = row;
  for (const [name, id = NO_TOKEN] of [
    ["endId", endId],
    ["padId", row.pad_id],
  ] as const) {
    if (id !== NO_TOKEN) checkTokenIds(name, [id], service.info.vocabSize);
  }
  return {
    text: row.text_input,
    maxTokens: row.max_tokens,
    minTokens: row.min_tokens ?? row.min_length,
    // Clients pad lists with empty strings, and send a single empty string for an empty list.
    stop: row.stop_words?.filter(Boolean),
    // An `end_id` replaces the model's EOS.
    ignoreEos: row.ignore_eos || endId !== undefined,
    stopTokenIds: endId === undefined || endId === NO_TOKEN || row.ignore_eos ? stopIds : [endId, ...stopIds],
    repetitionPenalty: row.repetition_penalty,
    presencePenalty: row.presence_penalty,
    frequencyPenalty: row.frequency_penalty,
    logitBias: await buildLogitBias(row, tokenizeWord),
    // Passed as token ids, because TensorRT-LLM bans only the exact spelling, not the form with a leading space.
    badWords: await Promise.all(
      badWords.filter(Boolean).map(async (word) => [...(await tokenizeWord("bad_words", word))]),
    ),
    promptEmbeddingTable: readEmbeddingTable(row, service.info.hiddenSize),
    ...(beams === 1 ? toSamplingSettings(row) : toBeamSettings(row)),
  };
}

/**
 * As in TensorRT-LLM, beam search ignores `top_k`, `top_p`, `min_p` and the seed, and has no length penalty by default.
 */
function toBeamSettings({
  beam_width: beamWidth,
  length_penalty: lengthPenalty = 0,
  temperature = 1,
}: Row): GenerationSettings {
  if (temperature === 0 || temperature === 1) return { beamWidth, lengthPenalty };
  throw invalidParam("temperature", `is ${temperature}, but beams are scored without one. Use 1`);
}

/** TensorRT-LLM is greedy by default, and its clients send these neutral values to mean the default. */
function toSamplingSettings(row: Row): GenerationSettings {
  const { temperature = 1, top_k: topK = 0, top_p: topP = 0, min_p: minP = 0, seed = row.random_seed } = row;
  const greedy = temperature === 1 && topK === 0 && topP === 0 && minP === 0;
  return {
    temperature: greedy ? 0 : temperature,
    topK,
    topP: topP === 0 ? 1 : topP,
    minP,
    seed: narrowSeed(seed),
  };
}

/** Tokenizes a word. `name` is the input that it came from, for error messages. */
type WordTokenizer = (name: string, word: string) => Promise<Int32Array | never[]>;

/** Caches tokens for one request, because one word list may apply to every row of a batch. */
export function createWordTokenizer({ tokenizer }: Service, signal: AbortSignal): WordTokenizer {
  const known = new Map<string, Int32Array>();
  return async (name, word) => {
    if (word === "") return [];
    if (!tokenizer)
      throw invalidParam(name, "needs a tokenizer, and this model has none. Name one with the server's --tokenizer");
    if (word.length > LIMITS.wordLength)
      throw invalidParam(name, `has a word above the limit of ${LIMITS.wordLength} characters`);
    const ids = known.get(word) ?? (await tokenizer.encode(word, { addSpecialTokens: false, signal }));
    known.set(word, ids);
    return ids;
  };
}

async function buildLogitBias(row: Row, tokenizeWord: WordTokenizer): Promise<Record<number, number> | undefined> {
  const { embedding_bias_words: words = [], embedding_bias_weights: weights = [] } = row;
  if (words.length !== weights.length && (words.some(Boolean) || weights.some(Boolean))) {
    throw invalidParam(
      "embedding_bias_weights",
      `has ${weights.length} weights for ${words.length} embedding_bias_words. Give one for each`,
    );
  }
  const bias = new Map<number, number>();
  for (const [index, word] of words.entries()) {
    for (const id of await tokenizeWord("embedding_bias_words", word))
      bias.set(id, (bias.get(id) ?? 0) + (weights[index] as number));
  }
  return bias.size > 0 ? Object.fromEntries(bias) : undefined;
}

/** The rows of a prompt's embedding table, if it has one. A flat list is split by the hidden size. */
function readEmbeddingTable(row: Row, hiddenSize: number): number[][] | undefined {
  const { prompt_embedding_table: table, prompt_vocab_size: declared = 0 } = row;
  const { values = [], width = hiddenSize } = table ?? {};
  if (values.length > 0 && (width !== hiddenSize || values.length % width !== 0)) {
    const given = table?.width === undefined ? `${values.length} values` : `rows of ${width} values`;
    throw invalidParam("prompt_embedding_table", `has ${given}, but the model's hidden size is ${hiddenSize}`);
  }
  const count = values.length / hiddenSize;
  if (declared !== 0 && declared !== count) {
    throw invalidParam("prompt_vocab_size", `is ${declared}, but prompt_embedding_table has ${count} rows`);
  }
  if (count === 0) return undefined;
  return Array.from({ length: count }, (_, at) => values.slice(at * width, (at + 1) * width));
}
