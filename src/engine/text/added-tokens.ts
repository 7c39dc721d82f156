import type { Fields } from "../../json.ts";
import { checkpoint } from "./job-queue.ts";
import { PrefixIndex } from "./prefix-index.ts";

/** Far above any real vocabulary. Tables are indexed by id, so a huge id would exhaust memory. */
export const MAX_VOCAB_SIZE = 2 ** 24;
const SPACE = /\p{White_Space}/u;
const ENDS_IN_WORD = /[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]$/u;
const STARTS_IN_WORD = /^[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]/u;

export interface AddedToken {
  id: number;
  content: string;
  special?: boolean;
  /** It is matched in the normalized text. */
  normalized?: boolean;
  /** It swallows the whitespace before it, or after it. */
  lstrip?: boolean;
  rstrip?: boolean;
  /** It does not match inside a word. */
  single_word?: boolean;
}

/** An added token in `tokenizer_config.json` replaces a `defined` one that has the same id. */
export function mergeAddedTokens(defined: readonly AddedToken[], config: Fields): AddedToken[] {
  const byId = new Map(defined.map((token) => [token.id, token]));
  for (const [id, token] of Object.entries(config.added_tokens_decoder ?? {})) {
    byId.set(Number(id), { ...token, id: Number(id) });
  }
  for (const { id, content } of byId.values()) {
    if (Number.isInteger(id) && id >= 0 && id < MAX_VOCAB_SIZE && typeof content === "string") continue;
    throw new Error(`the added token ${id} needs a whole id below ${MAX_VOCAB_SIZE} and a text as its content`);
  }
  return [...byId.values()];
}

export const listSpecialIds = (tokens: readonly AddedToken[]) =>
  tokens.flatMap(({ id, special }) => (special ? id : []));

const isInsideWord = (text: string, start: number, end: number) =>
  ENDS_IN_WORD.test(text.slice(Math.max(0, start - 2), start)) || STARTS_IN_WORD.test(text.slice(end, end + 2));

/** Reports, in order, the added tokens in a text and the non-empty parts between them, each with its offset. */
export type AddedTokenSplitter = (
  text: string,
  onToken: (id: number) => void,
  onText: (part: string, start: number) => void,
) => void;

/** The leftmost match wins, and among those the longest. */
export function createAddedTokenSplitter(tokens: readonly AddedToken[]): AddedTokenSplitter {
  const index = new PrefixIndex(tokens.map(({ content }, position) => [content, position]));
  return (text, onToken, onText) => {
    let partStart = 0;
    for (let at = 0; at < text.length; at++) {
      if (at % 1024 === 0) checkpoint();
      const match = index.findLongest(text, at);
      if (!match) continue;
      const token = tokens[match.id] as AddedToken;
      let [start, end] = [at, match.end];
      at = end - 1;
      if (end <= partStart || (token.single_word && isInsideWord(text, start, end))) continue;
      while (token.lstrip && start > partStart && SPACE.test(text.charAt(start - 1))) start--;
      while (token.rstrip && SPACE.test(text.charAt(end))) end++;
      if (start > partStart) onText(text.slice(partStart, start), partStart);
      onToken(token.id);
      partStart = end;
    }
    if (partStart < text.length) onText(text.slice(partStart), partStart);
  };
}
