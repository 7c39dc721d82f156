import { checkTokenIds } from "../../engine/settings.ts";
import type { GenerationSettings, Prompt } from "../../engine/types.ts";
import { LIMITS } from "../limits.ts";
import { invalid } from "../refusal.ts";
import type { Service } from "../service.ts";
import { embeddingTableOf } from "./embedding-table.ts";
import type { Row } from "./inputs.ts";

/** As `end_id` or `pad_id`. */
const NO_TOKEN = -1;

/** One row of a request, with the meanings that TensorRT-LLM gives its inputs. */
export async function toPrompt(row: Row, service: Service, tokensOf: WordTokens): Promise<Prompt> {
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
    // Lists are padded with empty words, and one alone is the usual way to send none.
    stop: row.stop_words?.filter(Boolean),
    // An `end_id` takes the place of the model's own.
    ignoreEos: row.ignore_eos || endId !== undefined,
    stopTokenIds: endId === undefined || endId === NO_TOKEN || row.ignore_eos ? stopIds : [endId, ...stopIds],
    repetitionPenalty: row.repetition_penalty,
    presencePenalty: row.presence_penalty,
    frequencyPenalty: row.frequency_penalty,
    logitBias: await logitBias(row, tokensOf),
    // As tokens, since TensorRT-LLM bans a word only as it is spelt.
    badWords: await Promise.all(badWords.filter(Boolean).map(async (word) => [...(await tokensOf("bad_words", word))])),
    promptEmbeddingTable: embeddingTableOf(row, service.info.hiddenSize),
    ...(beams === 1 ? sampling(row) : search(row)),
  };
}

/** As in TensorRT-LLM, a search ignores `top_k`, `top_p`, `min_p` and the seed, and by default a beam's length. */
function search({
  beam_width: beamWidth,
  length_penalty: lengthPenalty = 0,
  temperature = 1,
}: Row): GenerationSettings {
  if (temperature === 0 || temperature === 1) return { beamWidth, lengthPenalty };
  throw invalid("temperature", `is ${temperature}, but beams are scored without one. Use 1`);
}

/** TensorRT-LLM is greedy unless asked otherwise, and its clients send these neutral values for not asking. */
function sampling(row: Row): GenerationSettings {
  const { temperature = 1, top_k: topK = 0, top_p: topP = 0, min_p: minP = 0, seed = row.random_seed } = row;
  const greedy = temperature === 1 && topK === 0 && topP === 0 && minP === 0;
  return {
    temperature: greedy ? 0 : temperature,
    topK,
    topP: topP === 0 ? 1 : topP,
    minP,
    seed: seed && narrowed(seed),
  };
}

/** The engine's seeds have 53 bits. Dropping the low ones keeps large seeds apart. */
const narrowed = (seed: number) => (seed > Number.MAX_SAFE_INTEGER ? Math.floor(seed / 2 ** 12) : seed);

/** Gives the tokens of a word of the input `name`. */
type WordTokens = (name: string, word: string) => Promise<Int32Array | never[]>;

/** For one request. A list may serve every row of a batch, so each word is tokenized once. */
export function wordTokens({ tokenizer }: Service): WordTokens {
  const known = new Map<string, Int32Array>();
  return async (name, word) => {
    if (word === "") return [];
    if (!tokenizer)
      throw invalid(name, "needs a tokenizer, and this model has none. Name one with the server's --tokenizer");
    if (word.length > LIMITS.wordLength)
      throw invalid(name, `has a word above the limit of ${LIMITS.wordLength} characters`);
    const ids = known.get(word) ?? (await tokenizer.encode(word, { addSpecialTokens: false }));
    known.set(word, ids);
    return ids;
  };
}

async function logitBias(row: Row, tokensOf: WordTokens): Promise<Record<number, number> | undefined> {
  const { embedding_bias_words: words = [], embedding_bias_weights: weights = [] } = row;
  if (words.length !== weights.length && (words.some(Boolean) || weights.some(Boolean))) {
    throw invalid(
      "embedding_bias_weights",
      `has ${weights.length} weights for ${words.length} embedding_bias_words. Give one for each`,
    );
  }
  const bias = new Map<number, number>();
  for (const [index, word] of words.entries()) {
    for (const id of await tokensOf("embedding_bias_words", word))
      bias.set(id, (bias.get(id) ?? 0) + (weights[index] as number));
  }
  return bias.size > 0 ? Object.fromEntries(bias) : undefined;
}
