import type { ChatMessage } from "../types.ts";
import type { Vocabulary } from "./vocabulary.ts";

export interface TokenizerFacts {
  hasChatTemplate: boolean;
  eosTokenId: number | undefined;
  /** The highest id, plus one. */
  vocabSize: number;
  /** At least the most characters of a text that one token stands for. */
  longestToken: number;
  specialTokenIds: number[];
  /** How each of those is spelt. In `vocabulary` they are empty. */
  specialTokens: Map<number, string>;
  vocabulary: Vocabulary;
}

/** What a chat template reads besides the messages, such as `enable_thinking`. */
export type TemplateVariables = Record<string, unknown>;

export type Job =
  | { text: string; addSpecialTokens: boolean }
  | { messages: readonly ChatMessage[]; variables: TemplateVariables | undefined };

export interface JobMessage {
  id: number;
  job: Job;
}

/** The worker answers this id unasked, with the facts, once it has read the tokenizer. */
export const OPENING_ID = 0;

/** An error loses its class between threads, so the kind goes by name. */
export type Reply = { id: number } & (
  | { kind: "done"; value: TokenizerFacts | Int32Array }
  | { kind: "input-error" | "error"; message: string }
);
