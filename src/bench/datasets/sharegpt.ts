import { type Fields, isObject } from "../../json.ts";
import type { Conversation, Turn } from "./conversation.ts";
import { fieldsOf, firstOf, isBlank } from "./fields.ts";
import type { SkipReason } from "./skips.ts";

export interface RawMessage {
  /** Undefined for an unknown name. */
  role: "system" | "user" | "assistant" | undefined;
  text: unknown;
}

const USER_NAMES = ["human", "user"];
const MODEL_NAMES = ["gpt", "chatgpt", "assistant", "bot", "model", "ai", "bing", "bard"];
const SYSTEM_NAMES = ["system", "developer"];

function parseRole(speaker: unknown): RawMessage["role"] {
  const name = typeof speaker === "string" ? speaker.trim().toLowerCase() : "";
  if (USER_NAMES.includes(name)) return "user";
  if (MODEL_NAMES.includes(name)) return "assistant";
  return SYSTEM_NAMES.includes(name) ? "system" : undefined;
}

/** An item is one speaker's text, or in Firefly's layout a prompt with its answer. */
function parseMessage(item: unknown): RawMessage | RawMessage[] {
  if (typeof item === "string") return { role: undefined, text: item };
  const { from, role, value, content }: Fields = isObject(item) ? item : {};
  if ((value ?? content) !== undefined) return { role: parseRole(from ?? role), text: value ?? content };
  const fields = fieldsOf(item);
  const prompt = firstOf(fields, [...USER_NAMES, "input"]);
  if (prompt !== undefined) {
    return [
      { role: "user", text: prompt },
      { role: "assistant", text: firstOf(fields, [...MODEL_NAMES, "output"]) },
    ];
  }
  return {
    role: parseRole(firstOf(fields, ["from", "role", "speaker"])),
    text: firstOf(fields, ["value", "content", "text"]),
  };
}

export function parseMessages(items: unknown[]): RawMessage[] {
  return items.flatMap(parseMessage);
}

/** As far as the speakers alternate. Those with unknown names are told apart by their order. */
export function pairIntoTurns(messages: RawMessage[]): Turn[] {
  const turns: Turn[] = [];
  for (let at = 0; at < messages.length; at += 2) {
    const { role, text: prompt } = messages[at] as RawMessage;
    if (role === "assistant" || typeof prompt !== "string" || isBlank(prompt)) break;
    const reply = messages[at + 1];
    const answer = typeof reply?.text === "string" && !isBlank(reply.text) ? reply.text : undefined;
    turns.push({ prompt, answer: reply?.role === "user" ? undefined : answer });
    if (reply?.role === "user") break;
  }
  return turns;
}

export function isShareGpt(record: unknown): record is { conversations: unknown[] } {
  return isObject(record) && Array.isArray(record.conversations) && record.conversations.length > 0;
}

/** The first prompt must have its answer. System turns are passed over. */
export function readShareGpt(record: unknown): Conversation | SkipReason {
  if (!isShareGpt(record)) return "no-conversation";
  const messages = parseMessages(record.conversations).filter(({ role }) => role !== "system");
  const [prompt, answer] = messages;
  if (prompt?.role === "assistant") return "answer-first";
  if (!prompt || !answer || answer.role === "user") return "no-answer";
  if (typeof prompt.text !== "string" || typeof answer.text !== "string") return "not-text";
  if (isBlank(prompt.text)) return "empty-prompt";
  if (isBlank(answer.text)) return "empty-answer";
  return { history: [], turns: pairIntoTurns(messages) as Conversation["turns"] };
}
