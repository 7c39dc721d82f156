// Decides, once a chat is tokenized, how its reply is parsed.
import { decodeTokens } from "../text/detokenizer.ts";
import type { TokenizerInfo } from "../text/vocabulary.ts";
import type { ReplySpec } from "./reply-parser.ts";
import type { ChatRequest } from "./request.ts";

/** Any generation prompt fits in this many tokens. */
const GENERATION_PROMPT_TOKENS = 64;

/** Gives undefined if the reply is all text. */
export function planReply(
  { format, tools, parallel, continued }: ChatRequest,
  prompt: Int32Array,
  tokenizer: TokenizerInfo,
): ReplySpec | undefined {
  const end = { text: decodeTokens(tokenizer, prompt.subarray(-GENERATION_PROMPT_TOKENS)), continued };
  const { fields, prefix } = format.describe(end, { withCalls: tools.length > 0, constrained: false });
  if (fields.every(({ role }) => role === "content")) return undefined;
  return { fields, prefix, tools, maxCalls: parallel ? Number.POSITIVE_INFINITY : 1 };
}
