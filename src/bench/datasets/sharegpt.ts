import type { SkipReason } from "./skips.ts";

export interface Exchange {
  prompt: string;
  answer: string;
}

const USER_NAMES = new Set(["human", "user"]);
const MODEL_NAMES = new Set(["gpt", "chatgpt", "assistant", "bot", "model", "ai", "bing", "bard"]);
const SYSTEM_NAMES = new Set(["system", "developer"]);

function fieldsOf(value: unknown): Record<string, unknown> {
  return typeof value === "object" && value !== null ? (value as Record<string, unknown>) : {};
}

function readTurn(turn: unknown): { speaker: string; text: unknown } {
  const { from, role, value, content } = fieldsOf(turn);
  const speaker = from ?? role;
  return { speaker: typeof speaker === "string" ? speaker.trim().toLowerCase() : "", text: value ?? content };
}

/** The first prompt and its answer, system turns aside. Speakers with unknown names are told apart by their order. */
export function firstExchange(record: unknown): Exchange | SkipReason {
  const { conversations } = fieldsOf(record);
  if (!Array.isArray(conversations) || conversations.length === 0) return "no-conversation";
  const [prompt, answer] = conversations.map(readTurn).filter((turn) => !SYSTEM_NAMES.has(turn.speaker));
  if (prompt && MODEL_NAMES.has(prompt.speaker)) return "answer-first";
  if (!prompt || !answer || USER_NAMES.has(answer.speaker)) return "no-answer";
  if (typeof prompt.text !== "string" || typeof answer.text !== "string") return "not-text";
  if (prompt.text.trim() === "") return "empty-prompt";
  if (answer.text.trim() === "") return "empty-answer";
  return { prompt: prompt.text, answer: answer.text };
}
