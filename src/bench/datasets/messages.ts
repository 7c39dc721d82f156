// A record's list of messages, in any tool's spelling, as OpenAI chat messages and as turns.
import { type Fields, isObject, tryParseJson } from "../../json.ts";
import type { Conversation, Message, Turn } from "./conversation.ts";
import { fieldsOf, firstOf, isBlank, isText } from "./fields.ts";
import type { SkipReason } from "./skips.ts";

const USER_NAMES = ["human", "user"];
const MODEL_NAMES = ["gpt", "chatgpt", "assistant", "bot", "model", "ai", "bing", "bard"];
const TOOL_CALL_NAMES = ["function_call", "tool_call"];
const TOOL_RESULT_NAMES = ["observation", "function_response", "tool_response", "tool"];
/** A corpus of conversations has labels in its messages too, such as a language. Only these keys are the API's. */
const API_KEYS = ["name", "tool_calls", "tool_call_id", "function_call"];

function parseRole(speaker: unknown): string | undefined {
  const name = typeof speaker === "string" ? speaker.trim().toLowerCase() : "";
  if (USER_NAMES.includes(name)) return "user";
  if (MODEL_NAMES.includes(name)) return "assistant";
  if (TOOL_RESULT_NAMES.includes(name)) return "tool";
  return ["system", "developer", ...TOOL_CALL_NAMES].includes(name) ? name : undefined;
}

/** An item is one speaker's message, or in Firefly's layout a prompt with its answer. */
function parseItem(item: unknown, keepsKeys: boolean): Message | Message[] {
  if (!isObject(item)) return { content: item as string };
  // `weight` marks the messages to train on, in OpenAI's fine-tuning files.
  const { role, weight: _, ...rest } = item;
  if (typeof role === "string" && ("content" in item || "tool_calls" in item || "function_call" in item)) {
    const kept = keepsKeys
      ? rest
      : Object.fromEntries(API_KEYS.flatMap((key) => (item[key] ? [[key, item[key]]] : [])));
    return { role: parseRole(role) ?? role, ...(!keepsKeys && { content: item.content as string }), ...kept };
  }
  const fields = fieldsOf(item);
  const content = firstOf(fields, ["value", "content", "text"]) as string;
  const prompt = firstOf(fields, [...USER_NAMES, "input"]);
  if (content === undefined && prompt !== undefined) {
    return [
      { role: "user", content: prompt as string },
      { role: "assistant", content: firstOf(fields, [...MODEL_NAMES, "output"]) as string },
    ];
  }
  const known = parseRole(firstOf(fields, ["from", "role", "speaker"]));
  return known === undefined ? { content } : { role: known, content };
}

/** ShareGPT writes a call, or a list of them, as JSON text. Undefined for any other text. */
function parseToolCalls(text: unknown, firstId: number): Fields[] | undefined {
  const calls = [typeof text === "string" ? tryParseJson(text) : text].flat();
  if (calls.length === 0 || !calls.every(isObject) || !calls.every(({ name }) => isText(name))) return undefined;
  return calls.map(({ name, arguments: values = {} }, at) => ({
    // Mistral's templates need nine letters or digits.
    id: `call${`${firstId + at}`.padStart(5, "0")}`,
    type: "function",
    function: { name, arguments: typeof values === "string" ? values : JSON.stringify(values) },
  }));
}

/** Gives ShareGPT's calls and results the ids that join them. One result for several calls may be a list. */
function linkToolCalls(messages: Message[]): Message[] {
  let callCount = 0;
  let unanswered: Fields[] = [];
  return messages.flatMap<Message>((message) => {
    const { role = "", content } = message;
    if (TOOL_CALL_NAMES.includes(role)) {
      unanswered = parseToolCalls(content, callCount + 1) ?? [];
      callCount += unanswered.length;
      if (unanswered.length === 0) return { ...message, role: "assistant" };
      return { role: "assistant", content: null, tool_calls: [...unanswered] };
    }
    if (role !== "tool" || message.tool_call_id !== undefined || unanswered.length === 0) return message;
    const list = unanswered.length > 1 && typeof content === "string" ? tryParseJson(content) : undefined;
    const isOneEach = Array.isArray(list) && list.length === unanswered.length;
    const results = isOneEach
      ? list.map((each) => (typeof each === "string" ? each : JSON.stringify(each)))
      : [content];
    return results.map((result) => ({ ...message, tool_call_id: unanswered.shift()?.id, content: result as string }));
  });
}

/**
 * Speakers with unknown names are told apart by their order. An unknown `role` beside a user's, such as `ipython`,
 * stays as it is. `keepsKeys` says that every key of a message is meant for the server.
 */
export function parseMessages(items: unknown[], keepsKeys = false): Message[] {
  const messages = items.flatMap<Message>((item) => parseItem(item, keepsKeys));
  const hasUser = messages.some(({ role }) => role === "user");
  let last: string | undefined;
  for (const message of messages) {
    if (message.role === undefined || (!hasUser && !parseRole(message.role))) {
      message.role = last === "user" || last === "tool" ? "assistant" : "user";
    }
    if (!isSystem(message)) last = message.role;
  }
  return linkToolCalls(messages);
}

export function isSystem({ role }: Message): boolean {
  return role === "system" || role === "developer";
}

const callsTools = (message: Message) => [message.tool_calls ?? message.function_call ?? []].flat().length > 0;
const isPart = (part: unknown) =>
  isObject(part) && typeof part.type === "string" && (part.type !== "image_url" || part.image_url != null);

export function hasSendableContent({ content }: Message): boolean {
  return content == null || typeof content === "string" || (Array.isArray(content) && content.every(isPart));
}

function findFault(messages: Message[]): SkipReason | undefined {
  const { role, content } = messages.at(-1) as Message;
  if (!messages.every(hasSendableContent) || (role === "user" && content == null)) return "not-text";
  return role === "user" && (isBlank(content) || content?.length === 0) ? "empty-prompt" : undefined;
}

/** The plain text of a message's content. */
export function textsInMessage({ content }: Message): string[] {
  if (typeof content === "string") return [content];
  return Array.isArray(content) ? content.flatMap((part) => (typeof part?.text === "string" ? [part.text] : [])) : [];
}

/** What a model would write to give this message, to take its length. */
function answerIn(message: Message): string | undefined {
  const calls = callsTools(message) ? [message.tool_calls ?? message.function_call].flat() : [];
  const written = calls.map((call) => JSON.stringify(fieldsOf(call).function ?? call).replaceAll('\\"', '"'));
  const text = [...textsInMessage(message), ...written].join("\n");
  return isBlank(text) ? undefined : text;
}

/** A lone message of the user's with only text is kept as that text. */
export function toPrompt(messages: Message[]): string | Message[] {
  const [{ role, content, ...rest }] = messages as [Message];
  const isPlain = messages.length === 1 && role === "user" && Object.keys(rest).length === 0;
  return isPlain && typeof content === "string" ? content : messages;
}

export function toMessages(prompt: Turn["prompt"] | Int32Array): Message[] {
  return typeof prompt === "string" ? [{ role: "user", content: prompt }] : (prompt as Message[]);
}

/** The messages as one request. */
export function readRequest(messages: Message[]): Conversation | SkipReason {
  if (messages.length === 0 || messages.every(isSystem)) return "empty-prompt";
  return findFault(messages) ?? { history: messages.slice(0, -1), turns: [{ prompt: toPrompt(messages.slice(-1)) }] };
}

/** The messages as a conversation: a turn for each answer of the assistant's, as far as the speakers alternate. */
export function readTurns(messages: Message[]): Conversation | SkipReason {
  const start = messages.findIndex(({ role }) => role === "user");
  if (start < 0) return "empty-prompt";
  const history = messages.slice(0, start);
  if (!history.every(hasSendableContent)) return "not-text";
  const turns: Turn[] = [];
  let call: Message | undefined;
  for (let at = start; at < messages.length; ) {
    let end = at;
    while (end < messages.length && messages[end]?.role !== "assistant") end++;
    const [added, reply] = [messages.slice(at, end), messages[end]];
    if (added.every(isSystem)) break;
    const fault = findFault(call ? [call, ...added] : added);
    if (fault && turns.length === 0) return fault;
    if (fault) break;
    const answer = reply && answerIn(reply);
    turns.push(
      call ? { prompt: [call, ...added], answer, followsToolCall: true } : { prompt: toPrompt(added), answer },
    );
    const isAnswered = !["user", "assistant", undefined].includes(messages[end + 1]?.role);
    call = reply && isAnswered && (callsTools(reply) || !isSystem(messages[end + 1] as Message)) ? reply : undefined;
    at = end + 1;
  }
  return { history, turns: turns as Conversation["turns"] };
}
