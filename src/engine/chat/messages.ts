// Checks a conversation, and puts it in the shape that chat templates expect.
import { createHash } from "node:crypto";
import { describeValue } from "../../errors.ts";
import { type Fields, isObject, tryParseJson } from "../../json.ts";
import { FieldError, type RequestField, type Spelling } from "../field-error.ts";
import { hasImages, joinText } from "../text/chat-template.ts";
import type { CallSyntax } from "./families.ts";
import type { ReplyFormat } from "./reply-format.ts";
import { ID_CHARACTERS, ID_LENGTH } from "./tool-calls.ts";
import type { ImageSource, TextPart, Tool } from "./types.ts";

interface TemplateCall {
  id: string | undefined;
  type: "function";
  function: { name: string; arguments: Fields };
}

/** An image of a chat, and the path from `messages` to its part. */
export interface ChatImage {
  source: ImageSource;
  path: string;
}

/** `takeImages` removes `image` before a template sees the part. */
type TemplatePart = TextPart | { type: "image"; image?: ChatImage; text?: undefined };
type TemplateContent = string | TemplatePart[];

export interface TemplateMessage extends Fields {
  role: string;
  /** Parts only if there are several, or an image. */
  content: TemplateContent;
  tool_calls?: TemplateCall[];
  tool_call_id?: string;
}

/** The names under which templates read an assistant's earlier reasoning. */
const REASONING_NAMES = ["reasoning_content", "thinking", "reasoning"];
const TEXT_PART_TYPES: unknown[] = ["text", "input_text", "output_text", "refusal"];
const IMAGE_PART_TYPES: unknown[] = ["image_url", "input_image", "image"];
/** Qwen's own examples set these on an image's part. */
const IMAGE_SIZE_KEYS = ["min_pixels", "max_pixels", "resized_width", "resized_height"];
/** Other clients, such as Ollama's, put images beside a message's content. */
const MESSAGE_IMAGE_KEYS = ["images", "image", "image_url"];

export function invalidItem(name: RequestField, path: string, expected: string, value: unknown): FieldError {
  const problem =
    value === undefined ? `is missing. It must be ${expected}` : `must be ${expected}, not ${describeValue(value)}`;
  return new FieldError(name, ({ field }) => `${field(name)}${path} ${problem}.`, path);
}

/** The message is the part's name, followed by `problem`. */
export function invalidPart(path: string, problem: string | ((spelling: Spelling) => string)): FieldError {
  const render = (spelling: Spelling) =>
    `${spelling.field("messages")}${path} ${typeof problem === "string" ? problem : problem(spelling)}.`;
  return new FieldError("messages", render, path);
}

function readImage(part: Fields, path: string): ChatImage {
  const key = part.type === "image" ? (["path", "url"].find((name) => name in part) ?? "image") : "image_url";
  const given = part[key];
  const isNested = isObject(given) && (key === "image_url" || "url" in given) && !isImageSource(given);
  const { url: source, detail } = isNested ? given : { url: given, detail: part.detail };
  const holder = isNested ? `${path}.${key}` : path;
  if (!isImageSource(source))
    throw invalidItem(
      "messages",
      `${holder}.${isNested ? "url" : key}`,
      "an image's URL, or its bytes in a Uint8Array",
      source,
    );
  // The model's own processor sets the resolution, so `low` would be ignored.
  if (detail != null && detail !== "auto" && detail !== "high") {
    throw invalidItem("messages", `${holder}.detail`, "auto or high", detail);
  }
  const sizeKey = IMAGE_SIZE_KEYS.find((name) => (part[name] ?? (isNested ? given[name] : undefined)) != null);
  if (sizeKey) throw invalidPart(path, `has ${sizeKey}, which is not supported. Scale the image before you give it`);
  return { source, path };
}

function isImageSource(value: unknown): value is ImageSource {
  return (typeof value === "string" && value !== "") || value instanceof URL || value instanceof Uint8Array;
}

function readPart(part: unknown, path: string): TemplatePart {
  if (typeof part === "string") return { type: "text", text: part };
  if (!isObject(part)) throw invalidItem("messages", path, 'a part, { type: "text", text }', part);
  if (IMAGE_PART_TYPES.includes(part.type)) return { type: "image", image: readImage(part, path) };
  const medium = typeof part.type === "string" && /video|audio/.exec(part.type)?.[0];
  if (medium) throw invalidPart(path, `is ${medium}, which is not supported. Give only text and images`);
  if (!TEXT_PART_TYPES.includes(part.type))
    throw invalidItem("messages", `${path}.type`, "text or image_url", part.type);
  const text = part.text ?? part.refusal;
  if (typeof text !== "string") throw invalidItem("messages", `${path}.text`, "a string", text);
  return { type: "text", text };
}

function readContent({ role, content }: Fields, path: string): TemplateContent {
  if (typeof content === "string") return content;
  if (content === undefined && role === "assistant") return "";
  if (!Array.isArray(content)) throw invalidItem("messages", path, "a string or an array of parts", content);
  const parts = Array.from(content, (part, at) => readPart(part, `${path}[${at}]`));
  return parts.length > 1 || hasImages(parts) ? parts : joinText(parts);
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
  // The template would leave them out, and the model would answer without having seen them.
  const imageKey = MESSAGE_IMAGE_KEYS.find((key) => fields[key]);
  if (imageKey) {
    throw invalidPart(`${path}.${imageKey}`, "is not supported. Give each image as an image_url part of the content");
  }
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

/** Splits the images from the messages, in their order. Their bytes then never travel to the tokenizer's thread. */
export function takeImages(given: TemplateMessage[]): { messages: TemplateMessage[]; images: ChatImage[] } {
  const images: ChatImage[] = [];
  const take = (part: TemplatePart): TemplatePart => {
    if (part.type === "text") return part;
    images.push(part.image as ChatImage);
    return { type: "image" };
  };
  const messages = given.map((message) =>
    typeof message.content === "string" ? message : { ...message, content: message.content.map(take) },
  );
  return { messages, images };
}

/** Gives a string, unless there are images to keep. */
function concatContent(...contents: TemplateContent[]): TemplateContent {
  if (!contents.some(hasImages)) return contents.map(joinText).join("");
  return contents.flatMap((content) =>
    typeof content === "string" ? (content ? { type: "text", text: content } : []) : content,
  );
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

/** Kimi writes a call's id itself, and reads the tool's name from it. With other ids in its history, it calls badly. */
function numberIds(messages: TemplateMessage[]): TemplateMessage[] {
  const newIds = new Map<string | undefined, string>();
  let count = 0;
  return messages.map((message) => {
    const { role, tool_calls, tool_call_id } = message;
    if (role === "tool") return { ...message, tool_call_id: newIds.get(tool_call_id) ?? tool_call_id ?? "" };
    const calls = tool_calls?.map((call) => {
      const id = `functions.${call.function.name}:${count++}`;
      newIds.set(call.id, id);
      return { ...call, id };
    });
    return calls ? { ...message, tool_calls: calls } : message;
  });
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

function spellCalls(
  { begin, afterNumber, end, separator, list }: CallSyntax,
  calls: TemplateCall["function"][],
): string {
  const spelled = calls.map(
    ({ name, arguments: args }, at) => begin(name) + (afterNumber ? at + afterNumber : "") + JSON.stringify(args) + end,
  );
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
    const own = concatContent(message.content);
    const content =
      message.role === "tool"
        ? concatContent("Tool result: ", own)
        : concatContent(own, own && calls ? "\n" : "", calls ?? "");
    const role = message.role === "tool" ? "user" : message.role;
    // Many templates insist that the roles alternate.
    const previous = spelled.at(-1) as TemplateMessage;
    if (followsResult && role === "user") previous.content = concatContent(previous.content, "\n", content);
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
  const content =
    first.role === "system" ? concatContent(first.content, `\n\n${text}`) : concatContent(`${text}\n\n`, first.content);
  return [{ ...first, content }, ...rest];
}

/** Makes sure that the model sees every tool, call and result, whatever its chat template can take. */
export function fitToTemplate(messages: TemplateMessage[], tools: readonly Tool[], format: ReplyFormat) {
  const { syntax, ids } = format.callFamily;
  // Most templates know OpenAI's developer role only by its older name, system.
  let fitted = messages.map((message) =>
    message.role === "developer" && !format.knowsDeveloper ? { ...message, role: "system" } : message,
  );
  const hasCalls = messages.some(({ tool_calls, tool_call_id }) => tool_calls || tool_call_id);
  if (hasCalls && !format.rendersCalls) fitted = spellOutHistory(fitted, syntax);
  if (syntax.separator === undefined) fitted = serializeCalls(fitted);
  if (ids === "short") fitted = fitted.map(shortenIds);
  if (ids === "numbered") fitted = numberIds(fitted);
  return tools.length > 0 && !format.rendersTools ? spellOutTools(fitted, tools, syntax) : fitted;
}
