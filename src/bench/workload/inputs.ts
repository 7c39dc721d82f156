// Plain texts as embeddings and rerank requests.

import type { Inputs } from "../datasets/conversation.ts";
import { textsIn } from "./prompt-text.ts";
import type { TurnSpec } from "./types.ts";

/** About 16 tokens, which is usual for a search query. */
const QUERY = /^\s*(\S{1,24}\s*){1,16}/u;
const MOST_QUERY_CHARACTERS = 128;

/** One request with the texts of all of these. */
export function batchInputs(texts: TurnSpec[]): TurnSpec {
  const { cacheableTokens: _, ...first } = texts[0] as TurnSpec;
  return {
    ...first,
    content: { inputs: texts.flatMap(({ content }) => textsIn(content)) },
    inputTokens: texts.reduce((sum, { inputTokens }) => sum + inputTokens, 0),
    outputTokens: 0,
  };
}

/** Texts have no query of their own, so the first one's opening words are taken. A reranker reads it with each text. */
export function addQuery(turnSpec: TurnSpec): TurnSpec {
  const { inputs } = turnSpec.content as Inputs;
  const opening = Array.from(QUERY.exec(`${inputs[0]}`)?.[0] ?? "");
  const query = opening.slice(0, MOST_QUERY_CHARACTERS).join("").trim();
  const inputTokens = turnSpec.inputTokens + inputs.length * query.split(/\s+/).length;
  return { ...turnSpec, content: { inputs, query }, inputTokens };
}
