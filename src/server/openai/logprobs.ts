import { isUtf8 } from "node:buffer";
import type { TokenLogprob } from "../../engine/executor.ts";
import { decodeTokenBytes } from "../../engine/text/detokenizer.ts";
import type { Tokenizer } from "../../engine/text/tokenizer.ts";
import type { StepLogprobs } from "../../engine/types.ts";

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

export function createTokenNamer(tokenizer: Tokenizer | undefined, asIds: boolean): TokenNamer {
  return ({ tokenId, logprob }) => {
    const bytes = tokenizer && decodeTokenBytes(tokenizer, tokenId);
    const token = bytes && !asIds ? formatToken(bytes) : `token_id:${tokenId}`;
    return { token, logprob: Math.max(MIN_LOGPROB, logprob), bytes: bytes ? [...bytes] : null };
  };
}

export function chatLogprobs(steps: StepLogprobs[], name: TokenNamer) {
  return { content: steps.map((step) => ({ ...name(step), top_logprobs: step.top.map(name) })), refusal: null };
}

/** Counts the bytes that start a character. */
const countCharacters = ({ bytes }: NamedToken) => bytes?.filter((byte) => (byte & 0xc0) !== 0x80).length ?? 0;

/** `cursor.offset` counts the characters of this choice's earlier tokens, and is advanced past these. */
export function completionLogprobs(steps: StepLogprobs[], name: TokenNamer, cursor: { offset: number }) {
  const chosen = steps.map(name);
  return {
    tokens: chosen.map(({ token }) => token),
    token_logprobs: chosen.map(({ logprob }) => logprob),
    // The top log-probabilities always include the sampled token.
    top_logprobs: steps.map((step) =>
      Object.fromEntries([...step.top, step].map(name).map(({ token, logprob }) => [token, logprob])),
    ),
    text_offset: chosen.map((token) => {
      const { offset } = cursor;
      cursor.offset += countCharacters(token);
      return offset;
    }),
  };
}
