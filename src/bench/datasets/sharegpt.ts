import { isObject } from "../../json.ts";
import type { Conversation, Message } from "./conversation.ts";
import { isSystem, readTurns } from "./messages.ts";
import type { SkipReason } from "./skips.ts";

export const SHAREGPT = "ShareGPT";

export function isShareGpt(record: unknown): record is { conversations: unknown[] } {
  return isObject(record) && Array.isArray(record.conversations) && record.conversations.length > 0;
}

/** The first prompt must have its answer, unless it stands alone and the run gives the output's length. */
export function readShareGpt(messages: Message[], needsAnswer: boolean): Conversation | SkipReason {
  const [prompt, answer] = messages.filter((message) => !isSystem(message));
  if (prompt && prompt.role !== "user") return "answer-first";
  if (!prompt || (answer ? answer.role === "user" : needsAnswer)) return "no-answer";
  if (answer && answer.tool_calls === undefined && typeof (answer.content ?? 0) === "number") return "not-text";
  const reading = readTurns(messages);
  return typeof reading !== "string" && answer && reading.turns[0].answer === undefined ? "empty-answer" : reading;
}
