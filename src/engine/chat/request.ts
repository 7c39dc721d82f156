// From a chat's messages and settings to what the chat template is given, and to how the reply is read.
import { describeValue } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { FieldError, invalidField } from "../field-error.ts";
import { type ChatTemplateKwargs, joinText } from "../text/chat-template.ts";
import { BOOLEAN, type FieldRule } from "../validation.ts";
import {
  type ChatImage,
  fitToTemplate,
  invalidItem,
  readMessages,
  type TemplateMessage,
  takeImages,
} from "./messages.ts";
import type { ReplyFormat } from "./reply-format.ts";
import type { ChatSettings, Tool } from "./types.ts";

export interface ChatRequest {
  format: ReplyFormat;
  messages: TemplateMessage[];
  images: ChatImage[];
  kwargs: ChatTemplateKwargs;
  /** The tools that the reply may call. */
  tools: readonly Tool[];
  callRequired: boolean;
  parallel: boolean;
  /** The content of the last message, if the model is to continue it. */
  continued: string | undefined;
}

const MAX_TOOLS = 1024;
const EFFORTS: unknown[] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/** Any other character could be taken for the end of the name, in some family's format. */
const TOOL_NAME = /^[\p{L}\p{N}_.:/-]{1,256}$/u;

export const CHAT_RULES: Record<keyof ChatSettings, FieldRule> = {
  tools: {
    expected: `an array of at most ${MAX_TOOLS} tools`,
    accepts: (value) => Array.isArray(value) && value.length <= MAX_TOOLS,
  },
  toolChoice: {
    expected: 'none, auto, required or { type: "function", function: { name } }',
    accepts: (value) =>
      isObject(value)
        ? value.type === "function" && isObject(value.function) && typeof value.function.name === "string"
        : value === "none" || value === "auto" || value === "required",
  },
  parallelToolCalls: BOOLEAN,
  reasoningEffort: { expected: `one of ${EFFORTS.join(", ")}`, accepts: (value) => EFFORTS.includes(value) },
  chatTemplateKwargs: { expected: "an object", accepts: isObject },
  continueFinalMessage: BOOLEAN,
};

/** A prompt that skips the chat template would silently ignore these. */
export function refuseChatSettings(settings: ChatSettings): void {
  const { tools, toolChoice, reasoningEffort, chatTemplateKwargs = {}, continueFinalMessage } = settings;
  const asks = {
    tools: tools?.length,
    toolChoice: toolChoice === "required" || typeof toolChoice === "object",
    reasoningEffort,
    chatTemplateKwargs: Object.keys(chatTemplateKwargs).length,
    continueFinalMessage,
  };
  const name = (Object.keys(asks) as (keyof typeof asks)[]).find((key) => asks[key]);
  if (name) throw invalidField(name, "needs the chat template, so the prompt must be an array of messages");
}

function checkTools(tools: readonly unknown[]): void {
  const names = new Set<unknown>();
  for (const [at, tool] of tools.entries()) {
    const check = (valid: boolean, path: string, expected: string, value: unknown) => {
      if (!valid) throw invalidItem("tools", `[${at}]${path}`, expected, value);
    };
    const definition = isObject(tool) && tool.type === "function" && tool.function;
    if (!isObject(definition)) throw invalidItem("tools", `[${at}]`, '{ type: "function", function: { name } }', tool);
    const { name, description, parameters, strict } = definition;
    check(typeof name === "string" && TOOL_NAME.test(name), ".function.name", "letters, digits and _-.:/", name);
    check(!names.has(name), ".function.name", "different from the other tools' names", name);
    names.add(name);
    check(typeof (description ?? "") === "string", ".function.description", "a string", description);
    check(typeof (strict ?? false) === "boolean", ".function.strict", "true or false", strict);
    const schema = parameters ?? {};
    const isObjectSchema = isObject(schema) && (schema.type ?? "object") === "object";
    check(isObjectSchema, ".function.parameters", "the JSON Schema of an object", parameters);
  }
}

function chooseTools({ tools = [], toolChoice = "auto" }: ChatSettings, format: ReplyFormat): readonly Tool[] {
  if (toolChoice === "none") return [];
  if (typeof toolChoice === "object") {
    const { name } = toolChoice.function;
    const named = tools.filter((tool) => tool.function.name === name);
    if (named.length === 0)
      throw invalidField("toolChoice", `names ${describeValue(name)}, which is not among the tools`);
    return named;
  }
  if (toolChoice === "required" && tools.length === 0)
    throw invalidField("toolChoice", "is required, but there are no tools");
  if (toolChoice === "required" || tools.length === 0 || format.parsesCalls) return [...tools];
  throw new FieldError(
    "toolChoice",
    ({ field, option }) =>
      `This model has no known format for tool calls, so with ${field("toolChoice")} auto a call could not be told ` +
      `from an answer. Set it to required or to one tool, or name the format with ${option("toolCallParser")}.`,
  );
}

/** Checks a chat. `settings` must have passed `CHAT_RULES`. */
export function prepareChat(given: unknown, settings: ChatSettings, format: ReplyFormat): ChatRequest {
  const { toolChoice = "auto", reasoningEffort, chatTemplateKwargs, continueFinalMessage } = settings;
  checkTools(settings.tools ?? []);
  const tools = chooseTools(settings, format);
  // A model that sees tools calls them, so under `none` they stay out of the prompt.
  const shown = tools.length > 0 ? (settings.tools ?? []) : [];
  const { messages, images } = takeImages(fitToTemplate(readMessages(given), shown, format));
  const kwargs: ChatTemplateKwargs = {
    ...(reasoningEffort && { reasoning_effort: reasoningEffort, enable_thinking: reasoningEffort !== "none" }),
    ...chatTemplateKwargs,
    ...(shown.length > 0 && { tools: shown }),
    ...(continueFinalMessage && { continue_final_message: true }),
  };
  if (kwargs.continue_final_message && kwargs.add_generation_prompt) {
    throw invalidField("continueFinalMessage", "cannot go with add_generation_prompt, which starts a new message");
  }
  return {
    format,
    messages,
    images,
    kwargs,
    tools,
    callRequired: toolChoice === "required" || typeof toolChoice === "object",
    parallel: (settings.parallelToolCalls ?? true) && typeof toolChoice !== "object",
    continued: kwargs.continue_final_message ? joinText(messages.at(-1)?.content ?? "") : undefined,
  };
}
