import { isUtf8 } from "node:buffer";
import type { TokenLogprob } from "../../engine/executor.ts";
import { decodeTokenBytes } from "../../engine/text/detokenizer.ts";
import type { Tokenizer } from "../../engine/text/tokenizer.ts";
import type { StepLogprobs } from "../../engine/types.ts";
import { LazyArray } from "../http/json-response.ts";

/** JSON has no -Infinity, so OpenAI sends this instead. */
const MIN_LOGPROB = -9999;

interface NamedToken {
  token: string;
  logprob: number;
  bytes: number[] | null;
}

export type TokenNamer = (token: TokenLogprob) => NamedToken;

/**
 * A token that is not valid UTF-8 is shown as escaped bytes, as OpenAI does, so that different tokens have different
 * names.
 */
export function formatToken(bytes: Buffer): string {
  return isUtf8(bytes) ? bytes.toString() : `bytes:${bytes.toString("hex").replace(/../g, "\\x$&")}`;
}

/** Each namer remembers its tokens, because the same ones recur among a response's top log-probabilities. */
export function createTokenNamer(tokenizer: Tokenizer | undefined, asIds: boolean): TokenNamer {
  const names = new Map<number, Omit<NamedToken, "logprob">>();
  return ({ tokenId, logprob }) => {
    let name = names.get(tokenId);
    if (!name) {
      const bytes = tokenizer && decodeTokenBytes(tokenizer, tokenId);
      name = { token: bytes && !asIds ? formatToken(bytes) : `token_id:${tokenId}`, bytes: bytes ? [...bytes] : null };
      names.set(tokenId, name);
    }
    return { token: name.token, logprob: Math.max(MIN_LOGPROB, logprob), bytes: name.bytes };
  };
}

export function chatLogprobs(steps: StepLogprobs[], name: TokenNamer) {
  const content = new LazyArray(steps, (step) => Object.assign(name(step), { top_logprobs: step.top.map(name) }));
  return { content, refusal: null };
}

/** Counts the bytes that start a character. */
const countCharacters = ({ bytes }: NamedToken) => bytes?.filter((byte) => (byte & 0xc0) !== 0x80).length ?? 0;

/** A prompt's first token has nothing before it, and so no log-probability. */
type Step = StepLogprobs | { tokenId: number; logprob: 0; top: null };

/** The steps of an echoed prompt, and the offset at which its first token starts. */
export function echoLogprobs(prompt: Int32Array, scores: readonly StepLogprobs[], text: string, name: TokenNamer) {
  const steps: Step[] = [{ tokenId: prompt[0] as number, logprob: 0, top: null }, ...scores];
  // What the tokenizer put before the text, such as BOS, is not echoed, and so lies at a negative offset.
  const offset = steps.reduce((start, step) => start - countCharacters(name(step)), [...text].length);
  return { steps, offset };
}

/** `cursor.offset` counts the characters of this choice's earlier tokens, and is advanced as these are serialized. */
export function completionLogprobs(steps: Step[], name: TokenNamer, cursor: { offset: number }) {
  return {
    tokens: new LazyArray(steps, (step) => name(step).token),
    token_logprobs: new LazyArray(steps, (step) => step.top && name(step).logprob),
    // The top log-probabilities always include the sampled token.
    top_logprobs: new LazyArray(steps, (step) => {
      if (!step.top) return null;
      // Without a prototype, V8 makes a hash table at once, in place of a hidden class for each new order of tokens.
      const top: Record<string, number> = Object.create(null);
      for (const { token, logprob } of [...step.top, step].map(name)) top[token] = logprob;
      return top;
    }),
    text_offset: new LazyArray(steps, (step) => {
      const { offset } = cursor;
      cursor.offset += countCharacters(name(step));
      return Math.max(offset, 0);
    }),
  };
}

/** vLLM's `prompt_logprobs`. The sampler does not rank a token that lies outside the top ones. */
export function vllmPromptLogprobs(scores: readonly StepLogprobs[], name: TokenNamer) {
  return new LazyArray([null, ...scores], (step) => {
    if (!step) return null;
    const byId: Record<number, object> = {};
    for (const [index, each] of [step, ...step.top].entries()) {
      const { token, logprob } = name(each);
      byId[each.tokenId] = { logprob, rank: index || null, decoded_token: token };
    }
    return byId;
  });
}
