// Checks a conversation, and puts it in the shape that chat templates expect.
import { createHash } from "node:crypto";
import { describeValue } from "../../errors.ts";
import { type Fields, isObject, tryParseJson } from "../../json.ts";
import { FieldError, type RequestField } from "../field-error.ts";
import { joinText } from "../text/chat-template.ts";
import type { CallSyntax } from "./families.ts";
import type { ReplyFormat } from "./reply-format.ts";
import { ID_CHARACTERS, ID_LENGTH } from "./tool-calls.ts";
import type { TextPart, Tool } from "./types.ts";

interface TemplateCall {
  id: string | undefined;
  type: "function";
  function: { name: string; arguments: Fields };
}

export interface TemplateMessage extends Fields {
  role: string;
  /** Parts only if there are several. */
  content: string | TextPart[];
  tool_calls?: TemplateCall[];
  tool_call_id?: string;
}

/** The names under which templates read an assistant's earlier reasoning. */
const REASONING_NAMES = ["reasoning_content", "thinking", "reasoning"];
const TEXT_PART_TYPES: unknown[] = ["text", "input_text", "output_text", "refusal"];

export function invalidItem(name: RequestField, path: string, expected: string, value: unknown): FieldError {
  const problem =
    value === undefined ? `is missing. It must be ${expected}` : `must be ${expected}, not ${describeValue(value)}`;
  return new FieldError(name, ({ field }) => `${field(name)}${path} ${problem}.`, path);
}

function readPart(part: unknown, path: string): TextPart {
  if (typeof part === "string") return { type: "text", text: part };
  if (!isObject(part)) throw invalidItem("messages", path, 'a part, { type: "text", text }', part);
  if (!TEXT_PART_TYPES.includes(part.type)) throw invalidItem("messages", `${path}.type`, "text", part.type);
  const text = part.text ?? part.refusal;
  if (typeof text !== "string") throw invalidItem("messages", `${path}.text`, "a string", text);
  return { type: "text", text };
}

function readContent({ role, content }: Fields, path: string): TemplateMessage["content"] {
  if (typeof content === "string") return content;
  if (content === undefined && role === "assistant") return "";
  if (!Array.isArray(content)) throw invalidItem("messages", path, "a string or an array of parts", content);
  const parts = Array.from(content, (part, at) => readPart(part, `${path}[${at}]`));
  return parts.length > 1 ? parts : joinText(parts);
}

/**
 * SDKs send back nulls and empty lists, which must go, because templates test whether a key is present. Reasoning is
 * put under all of its names.
 */
export function normalizeFields(message: Fields): Fields {
  const isSet = (value: unknown) => value != null && !(Array.isArray(value) && value.length === 0);
  const entries = Object.entries(message).filter(([key, value]) => (key === "content" ? value != null : isSet(value)));
  const given = REASONING_NAMES.map((name) => message[name]).filter((value) => typeof value === "string");
  const reasoning = given.find(Boolean) ?? given[0];
  if (reasoning === undefined) return Object.fromEntries(entries);
  const copies = REASONING_NAMES.map((name) => [name, message[name] || reasoning]);
  // The keys keep the order that transformers gives them.
  return { thinking: reasoning, ...Object.fromEntries([...entries, ...copies]) };
}

/** OpenAI's API has the arguments as text, and templates want an object. */
function parseArguments(text: string): unknown {
  const parsed = tryParseJson(text.trim() || "{}");
  if (parsed === undefined || !/\d{16}/.test(text)) return parsed;
  // A 64-bit id would be rounded. As a string, the model at least sees its digits.
  const quoteIfUnsafe = (token: string) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${token}"` : token;
  return JSON.parse(text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|[-+.\deE]+/g, quoteIfUnsafe));
}

function readCall(call: unknown, path: string): TemplateCall {
  const { id, function: called }: Fields = isObject(call) ? call : {};
  if (!isObject(called) || typeof called.name !== "string" || (id != null && typeof id !== "string")) {
    throw invalidItem("messages", path, "a call, { id, type, function: { name, arguments } }", call);
  }
  const given = called.arguments ?? {};
  const args = typeof given === "string" ? parseArguments(given) : given;
  if (!isObject(args)) throw invalidItem("messages", `${path}.function.arguments`, "a JSON object", given);
  return { id: id ?? undefined, type: "function", function: { name: called.name, arguments: args } };
}

function readMessage(message: unknown, index: number): TemplateMessage {
  const path = `[${index}]`;
  if (!isObject(message)) throw invalidItem("messages", path, "an object with a role and content", message);
  const { role } = message;
  if (typeof role !== "string" || role === "")
    throw invalidItem("messages", `${path}.role`, "a role, such as user", role);
  for (const key of ["name", "tool_call_id", "reasoning", "reasoning_content"]) {
    if (typeof (message[key] ?? "") !== "string")
      throw invalidItem("messages", `${path}.${key}`, "a string", message[key]);
  }
  const { tool_calls: calls, ...fields } = normalizeFields(message);
  if (!Array.isArray(calls ?? [])) throw invalidItem("messages", `${path}.tool_calls`, "an array", calls);
  return {
    ...fields,
    role,
    content: readContent(fields, `${path}.content`),
    ...(Array.isArray(calls) && {
      tool_calls: Array.from(calls, (call, at) => readCall(call, `${path}.tool_calls[${at}]`)),
    }),
  };
}

export function readMessages(messages: unknown): TemplateMessage[] {
  if (!Array.isArray(messages)) throw invalidItem("messages", "", "an array of messages", messages);
  return Array.from(messages, readMessage);
}

function shortenId(id = ""): string {
  if (id.length === ID_LENGTH && /^[a-z\d]+$/i.test(id)) return id;
  const hash = createHash("sha256").update(id).digest().subarray(0, ID_LENGTH);
  return Array.from(hash, (byte) => ID_CHARACTERS[byte % ID_CHARACTERS.length]).join("");
}

function shortenIds(message: TemplateMessage): TemplateMessage {
  const { role, tool_calls, tool_call_id } = message;
  if (role === "tool") return { ...message, tool_call_id: shortenId(tool_call_id) };
  return tool_calls
    ? { ...message, tool_calls: tool_calls.map((call) => ({ ...call, id: shortenId(call.id) })) }
    : message;
}

/** Gives each of several parallel calls its own turn, before its result. Some templates would show only the first. */
function serializeCalls(messages: TemplateMessage[]): TemplateMessage[] {
  const serial: TemplateMessage[] = [];
  for (let at = 0; at < messages.length; ) {
    const message = messages[at++] as TemplateMessage;
    const calls = message.tool_calls ?? [];
    if (calls.length < 2) {
      serial.push(message);
      continue;
    }
    const results: TemplateMessage[] = [];
    while (messages[at]?.role === "tool") results.push(messages[at++] as TemplateMessage);
    const order = new Map(calls.map(({ id }, place) => [id, place]));
    results.sort((a, b) => (order.get(a.tool_call_id) ?? 0) - (order.get(b.tool_call_id) ?? 0));
    for (const [place, call] of calls.entries()) {
      const turn = place === 0 ? message : { role: "assistant", content: "" };
      serial.push({ ...turn, tool_calls: [call] }, ...results.slice(place, place + 1));
    }
    for (const extra of results.slice(calls.length)) serial.push(extra);
  }
  return serial;
}

function spellCalls({ begin, end, separator, list }: CallSyntax, calls: TemplateCall["function"][]): string {
  const spelled = calls.map(({ name, arguments: args }) => begin(name) + JSON.stringify(args) + end);
  return (list?.open ?? "") + spelled.join(separator ?? "\n") + (list?.close ?? "");
}

/** For a template that would drop them: calls become the assistant's text, and their results the user's. */
function spellOutHistory(messages: TemplateMessage[], syntax: CallSyntax): TemplateMessage[] {
  const spelled: TemplateMessage[] = [];
  for (const [at, { tool_calls, ...message }] of messages.entries()) {
    const followsResult = messages[at - 1]?.role === "tool";
    const calls =
      tool_calls &&
      spellCalls(
        syntax,
        tool_calls.map((call) => call.function),
      );
    const text = joinText(message.content);
    const content = message.role === "tool" ? `Tool result: ${text}` : [text, calls].filter(Boolean).join("\n");
    const role = message.role === "tool" ? "user" : message.role;
    // Many templates insist that the roles alternate.
    if (followsResult && role === "user") (spelled.at(-1) as TemplateMessage).content += `\n${content}`;
    else spelled.push({ ...message, role, content });
  }
  return spelled;
}

/** For a template that would drop them. They join the first message, since not every template has a system role. */
function spellOutTools([first, ...rest]: TemplateMessage[], tools: readonly Tool[], syntax: CallSyntax) {
  const definitions = tools.map((tool) => JSON.stringify(tool.function)).join("\n");
  const example = spellCalls(syntax, [{ name: "NAME", arguments: { PARAMETER: "VALUE" } }]);
  const text = `You have these tools:\n${definitions}\n\nTo call one, write:\n${example}`;
  if (!first) return [];
  const [role, content] = [first.role, joinText(first.content)];
  return [{ ...first, role, content: role === "system" ? `${content}\n\n${text}` : `${text}\n\n${content}` }, ...rest];
}

/** Makes sure that the model sees every tool, call and result, whatever its chat template can take. */
export function fitToTemplate(messages: TemplateMessage[], tools: readonly Tool[], format: ReplyFormat) {
  const { syntax, shortIds } = format.callFamily;
  // Most templates know OpenAI's developer role only by its older name, system.
  let fitted = messages.map((message) =>
    message.role === "developer" && !format.knowsDeveloper ? { ...message, role: "system" } : message,
  );
  const hasCalls = messages.some(({ tool_calls, tool_call_id }) => tool_calls || tool_call_id);
  if (hasCalls && !format.rendersCalls) fitted = spellOutHistory(fitted, syntax);
  if (syntax.separator === undefined) fitted = serializeCalls(fitted);
  if (shortIds) fitted = fitted.map(shortenIds);
  return tools.length > 0 && !format.rendersTools ? spellOutTools(fitted, tools, syntax) : fitted;
}
