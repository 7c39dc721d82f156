// The model that `--verify` holds answers against: in this process, or behind another server.
import type { Fields } from "../../../json.ts";
import type { Message } from "../../datasets/conversation.ts";

export interface RankedToken {
  id: number;
  logprob: number;
  text: string;
  isSpecial: boolean;
  /** It ends an answer. Such a token counts as special too. */
  isEnd: boolean;
}

/** One of an answer's tokens, with the reference's likeliest at its position, best first. */
export interface ScoredToken extends RankedToken {
  top: RankedToken[];
}

export interface Reference {
  /** For people. It holds no secret. */
  name: string;
  /** The most tokens of prompt and answer that it can score. */
  contextTokens: number;
  encode(text: string, addSpecialTokens: boolean): Promise<number[]>;
  /** Applies the chat template, which gets `variables`. */
  encodeChat(messages: Message[], variables: Fields): Promise<number[]>;
  /** Without special tokens. Undefined if an id is not in the vocabulary. */
  decode(ids: number[]): Promise<string | undefined>;
  /** Scores the answer in one prefill. */
  score(prompt: number[], answer: number[]): Promise<ScoredToken[]>;
  close(): Promise<void>;
}

/** How special tokens are commonly spelt. */
export const SPECIAL_TOKEN = /<[^<>\s]*[|｜][^<>\s]*>|<(?:\/?s|bos|eos|pad|(?:start|end)_of_turn)>/g;

/** A longer prefill would take many minutes on a CPU, and its scores would pass the limit on a server's reply. */
export const LONGEST_CONTEXT = 32_768;

/** Leaves two choices after the end tokens that a server may have masked. */
export const TOP_TOKENS = 4;
