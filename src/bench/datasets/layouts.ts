import { type Fields, isObject } from "../../json.ts";
import type { Conversation, Message, Turn } from "./conversation.ts";
import { fieldsOf, firstOf, isBlank, lengthIn, plainName } from "./fields.ts";
import { pairIntoTurns, parseMessages, type RawMessage } from "./sharegpt.ts";
import type { SkipReason } from "./skips.ts";

type Reading = Conversation | SkipReason;

export interface LaidOut {
  layout: string;
  reading: Reading;
}

const MESSAGE_FIELDS = ["messages", "conversation", "conversations"];
/** Unlike `prompt`, these may be only the question, with its passage in `context`. */
const QUESTION_FIELDS = ["input", "question", "query", "text"];
/** The fields and columns that can hold a prompt. The first that a record has is used. */
export const PROMPT_FIELDS = ["prompt", "instruction", ...QUESTION_FIELDS];
const ANSWER_FIELDS = ["output", "completion", "response", "answer"];
const LENGTH_FIELDS = [
  "outputlen",
  "outputlength",
  "outputtokens",
  "maxcompletiontokens",
  "maxtokens",
  "maxnewtokens",
  "maxoutputtokens",
];
/** The columns of a table that are read beside its prompts. */
export const OTHER_FIELDS = ["system", "context", ...ANSWER_FIELDS, ...LENGTH_FIELDS];

const textIn = (value: unknown) => (typeof value === "string" && !isBlank(value) ? value : undefined);

/** A prompt made of the parts that are not blank. */
function oneTurn(parts: unknown[], rest: Omit<Turn, "prompt"> = {}): Reading {
  const given = parts.filter((part) => !isBlank(part));
  if (given.length === 0) return "empty-prompt";
  if (given.some((part) => typeof part !== "string")) return "not-text";
  return { history: [], turns: [{ prompt: given.join("\n\n"), ...rest }] };
}

/** OpenAI's content may be a list of parts. One that is not text, such as an image, leaves it as it is. */
function withPartsJoined({ role, text }: RawMessage): RawMessage {
  const parts = Array.isArray(text) ? text.map((part) => fieldsOf(part).text) : [undefined];
  return { role, text: parts.every((part) => typeof part === "string") ? parts.join("\n") : text };
}

/** Messages that end with the user's are one request, history and all. Others are a conversation to replay. */
function readMessages(items: unknown[]): Reading {
  const messages = parseMessages(items).map(withPartsJoined);
  const start =
    messages.at(-1)?.role === "user"
      ? messages.length - 1
      : messages.findIndex(({ role }) => role === "user" || role === undefined);
  if (start < 0) return "empty-prompt";
  if (messages.slice(0, start + 1).some(({ text }) => typeof text !== "string")) return "not-text";
  const [first, ...later] = pairIntoTurns(messages.slice(start).filter(({ role }) => role !== "system"));
  const history = messages.slice(0, start).map(({ role = "user", text }) => ({ role, content: text }) as Message);
  return first ? { history, turns: [first, ...later] } : "empty-prompt";
}

function readTurns([first, ...later]: unknown[]): Reading {
  const reading = oneTurn([first]);
  if (typeof reading === "string") return reading;
  if (!later.every(textIn)) return "not-text";
  return { history: [], turns: [reading.turns[0], ...later.map((prompt) => ({ prompt: prompt as string }))] };
}

function withLength(reading: Reading, stated: unknown): Reading {
  if (typeof reading === "string" || isBlank(stated)) return reading;
  const outputTokens = lengthIn(stated);
  if (!outputTokens) return "bad-length";
  for (const turn of reading.turns) turn.outputTokens = outputTokens;
  return reading;
}

function readList(list: unknown[]): LaidOut | undefined {
  if (list.length > 0 && list.every(isObject)) return { layout: "OpenAI messages", reading: readMessages(list) };
  if (list.length !== 3) return undefined;
  const [prompt, promptLength, outputLength] = list;
  const reading = oneTurn([prompt], { promptTokens: lengthIn(promptLength) || undefined });
  return { layout: "[prompt, prompt_len, output_len] triples", reading: withLength(reading, outputLength) };
}

function readFields(fields: Fields, promptField: string | undefined): LaidOut | undefined {
  const answer = textIn(
    firstOf(
      fields,
      ANSWER_FIELDS.filter((name) => name !== promptField),
    ),
  );
  const from = (name: string, context?: unknown): LaidOut | undefined => {
    const value = fields[name];
    if (value === undefined) return undefined;
    if (Array.isArray(value) && value.some(isObject)) {
      return { layout: name === "messages" ? "OpenAI messages" : "Conversations", reading: readMessages(value) };
    }
    if (Array.isArray(value)) return { layout: "Turns", reading: readTurns(value) };
    const layout = context === undefined ? "Prompts" : "Questions with a context";
    return { layout, reading: oneTurn([context, value], { answer }) };
  };
  if (promptField !== undefined) return from(promptField);
  const listed = [...MESSAGE_FIELDS, "turns"].find((name) => Array.isArray(fields[name]));
  if (listed !== undefined) return from(listed);
  if (fields.prompt !== undefined) return from("prompt");
  if (fields.instruction !== undefined) {
    return { layout: "Alpaca", reading: oneTurn([fields.instruction, fields.context, fields.input], { answer }) };
  }
  const question = QUESTION_FIELDS.find((name) => fields[name] !== undefined);
  return question === undefined ? undefined : from(question, textIn(fields.context));
}

/** Reads a record of any layout with text but ShareGPT's. Undefined if it has none of them. */
export function readLayout(record: unknown, column?: string): LaidOut | undefined {
  if (typeof record === "string") return { layout: "Prompts", reading: oneTurn([record]) };
  if (Array.isArray(record)) return readList(record);
  const outer = fieldsOf(record);
  const isBatch = isObject(outer.body);
  const fields = isBatch ? fieldsOf(outer.body) : outer;
  const found = readFields(fields, column && plainName(column));
  if (!found) return undefined;
  const reading = withLength(found.reading, firstOf(fields, LENGTH_FIELDS));
  const system = textIn(fields.system);
  if (system && typeof reading !== "string") reading.history.unshift({ role: "system", content: system });
  return { layout: isBatch ? "OpenAI batch" : found.layout, reading };
}
