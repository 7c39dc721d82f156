import { z } from "zod";
import type { ChatMessage, ChatSettings, ToolCall } from "../../engine/chat/types.ts";
import { type Fields, withoutNulls } from "../../json.ts";
import { ApiError, checkSize, invalidParam } from "../api-error.ts";
import { JsonScanner } from "../http/json-scanner.ts";
import { LIMITS } from "../limits.ts";
import { anyArray } from "../parse-body.ts";
import type { Service } from "../service.ts";
import { refuseUnsupported, unsupportedParam } from "../unsupported.ts";
import { flag } from "./body.ts";

const isWithin = (limit: number) => (value: unknown) => JSON.stringify(value).length <= limit;

/** The fields that steer the chat template. The engine checks what is inside them. */
export const TEMPLATE_FIELDS = {
  tools: anyArray("an array of tools")
    .refine(isWithin(LIMITS.tools), { error: `at most ${LIMITS.tools} characters of JSON` })
    .optional(),
  tool_choice: z.custom<ChatSettings["toolChoice"]>().optional(),
  parallel_tool_calls: flag,
  reasoning_effort: z.custom<ChatSettings["reasoningEffort"]>().optional(),
  continue_final_message: flag,
  add_generation_prompt: flag,
  enable_thinking: flag,
  chat_template_kwargs: z
    .record(z.string(), z.unknown())
    .refine(isWithin(LIMITS.templateVariables), { error: `at most ${LIMITS.templateVariables} characters of JSON` })
    .optional(),
};

type TemplateBody = z.output<z.ZodObject<typeof TEMPLATE_FIELDS>>;

export function readChatSettings(body: TemplateBody): ChatSettings {
  const { add_generation_prompt, enable_thinking, chat_template_kwargs = {} } = body;
  // In transformers this is an option, not a variable. A template would ignore it.
  refuseUnsupported(withoutNulls({ chat_template: chat_template_kwargs.chat_template }));
  return {
    tools: body.tools as ChatSettings["tools"],
    toolChoice: body.tool_choice,
    parallelToolCalls: body.parallel_tool_calls,
    reasoningEffort: body.reasoning_effort,
    continueFinalMessage: body.continue_final_message,
    chatTemplateKwargs: { ...withoutNulls({ add_generation_prompt, enable_thinking }), ...chat_template_kwargs },
  } satisfies Record<keyof ChatSettings, unknown>;
}

/** For a prompt that skips the chat template. Template variables are ignored, and the engine refuses tools and the like. */
export function readRawPromptSettings(body: TemplateBody): ChatSettings {
  return { ...readChatSettings(body), chatTemplateKwargs: undefined };
}

/** Holds the messages to the server's limits. The engine checks the rest, and fits them to the chat template. */
export function limitMessages(messages: unknown[]): ChatMessage[] {
  if (messages.length === 0) throw invalidParam("messages", "is empty. Give at least one");
  const calls: unknown[][] = [];
  let pieces = 0;
  for (const [index, message] of messages.entries()) {
    const { role, content, tool_calls, function_call } = (message ?? {}) as Fields;
    if (role === "function") throw unsupportedParam(`messages[${index}].role`, "calls that role tool");
    if (function_call) throw unsupportedParam(`messages[${index}].function_call`, "calls it tool_calls");
    if (Array.isArray(tool_calls)) calls.push(tool_calls);
    pieces += (Array.isArray(content) && content.length) || 1;
  }
  checkSize("messages", pieces + calls.reduce((sum, { length }) => sum + length, 0), "parts", LIMITS.messages);
  // Arguments are JSON inside a string, which the body's limits did not see.
  const texts = calls.flat().map((call) => (call as Partial<ToolCall> | null)?.function?.arguments);
  const json = texts.filter((text) => typeof text === "string").join("");
  checkSize("messages", json.length, "characters of tool call arguments", LIMITS.callArguments);
  const bytes = Buffer.from(json);
  new JsonScanner(bytes).scanTo(bytes.length);
  return messages as ChatMessage[];
}

export function checkChatTemplate({ tokenizer }: Service, addSpecialTokens: boolean | undefined): void {
  if (addSpecialTokens) throw unsupportedParam("add_special_tokens", "leaves a chat's special tokens to its template");
  if (tokenizer?.hasChatTemplate) return;
  throw new ApiError("invalid", "This model has no chat template. Send a prompt to /v1/completions.", "messages");
}
