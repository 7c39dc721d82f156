// Decides, once a chat is tokenized, how its reply is constrained and how it is parsed.
import { FieldError, invalidField } from "../field-error.ts";
import type { Format } from "../sampling/format.ts";
import { decodeTokens } from "../text/detokenizer.ts";
import type { TokenizerInfo } from "../text/vocabulary.ts";
import { buildReplyGrammar } from "./reply-grammar.ts";
import type { ReplySpec } from "./reply-parser.ts";
import type { ChatRequest } from "./request.ts";

export interface ReplyPlan {
  /** Undefined if the reply is all text. */
  reply?: ReplySpec | undefined;
  /** Undefined if the model may write anything. */
  format: Format | undefined;
}

/** Any generation prompt fits in this many tokens. */
const GENERATION_PROMPT_TOKENS = 64;

function needsGrammar({ format, tools, callRequired, parallel, continued }: ChatRequest, hasAnswerFormat: boolean) {
  if (tools.length === 0) return hasAnswerFormat;
  const isEnforced = callRequired || hasAnswerFormat || tools.some((tool) => tool.function.strict);
  if (isEnforced && continued) {
    throw invalidField("continueFinalMessage", "cannot go with calls that a grammar enforces, which start a reply");
  }
  // The grammar would be for plain JSON, while the model chooses to call in its own way.
  if (isEnforced && !callRequired && !format.tools) {
    throw new FieldError(
      "tools",
      ({ field }) =>
        `This model's format for tool calls can be read but not enforced. Set ${field("toolChoice")} to required or ` +
        `to one tool, or leave out strict and ${field("responseFormat")}.`,
    );
  }
  // A grammar also ends the reply after its one call.
  return isEnforced || (!parallel && !continued && format.tools !== undefined);
}

/** `answer` is the format that the caller asked the answer to have. */
export function planReply(
  chat: ChatRequest,
  prompt: Int32Array,
  tokenizer: TokenizerInfo,
  answer: Format | undefined,
): ReplyPlan {
  const { tools, parallel, continued } = chat;
  const end = { text: decodeTokens(tokenizer, prompt.subarray(-GENERATION_PROMPT_TOKENS)), continued };
  const constrained = needsGrammar(chat, answer !== undefined);
  const format = constrained ? buildReplyGrammar(chat, chat.format.findStage(end), answer) : undefined;
  const described = chat.format.describe(end, { withCalls: tools.length > 0, constrained });
  if (described.fields.every(({ role }) => role === "content")) return { format };
  // If the grammar has calls only in place of the answer, it would not check one inside the answer.
  const callsReplaceAnswer = constrained && (answer || !chat.format.callFamily.syntax.trigger);
  const fields = described.fields.map((field) =>
    callsReplaceAnswer && field.role === "toolCalls" ? { ...field, precedesAnswer: true } : field,
  );
  const maxCalls = parallel ? Number.POSITIVE_INFINITY : 1;
  return { format, reply: { fields, prefix: described.prefix, tools, maxCalls } };
}
