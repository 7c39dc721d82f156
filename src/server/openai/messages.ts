import { z } from "zod";
import type { ChatMessage, ChatSettings, ToolCall } from "../../engine/chat/types.ts";
import { type Fields, withoutNulls } from "../../json.ts";
import { ApiError, checkSize, invalidParam } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { anyArray, parseBody } from "../parse-body.ts";
import type { Service } from "../service.ts";
import { refuseUnsupported, unsupportedParam } from "../unsupported.ts";
import { flag, stringOrArray } from "./body.ts";

const MESSAGE = z.looseObject({
  role: z.string().min(1, { error: "a role, such as user" }),
  content: stringOrArray("a string or an array of parts").nullish(),
  name: z.string().nullish(),
  reasoning_content: z.string().nullish(),
  reasoning: z.string().nullish(),
  tool_calls: anyArray("an array").nullish(),
  function_call: z.unknown().optional(),
});
const PART = z.object({ type: z.string(), text: z.string().nullish(), refusal: z.string().nullish() });
const TEXT_PARTS = new Set(["text", "input_text", "output_text", "refusal"]);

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

export function readChatSettings(body: z.output<z.ZodObject<typeof TEMPLATE_FIELDS>>): ChatSettings {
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

function readTextPart(part: unknown, at: string): string {
  if (typeof part === "string") return part;
  const { type, text, refusal } = parseBody(PART, part, at);
  if (!TEXT_PARTS.has(type)) throw unsupportedParam(`${at}.type`, `reads only text, not ${type.slice(0, 40)}`);
  return parseBody(z.string(), text ?? refusal ?? undefined, `${at}.text`);
}

/**
 * A message's other text fields, such as `name`, go to the template. SDKs also send back nulls and empty lists, which
 * must not, because templates test whether a key is present.
 */
function readExtraFields(fields: Fields): Partial<ChatMessage> {
  // vLLM renamed reasoning_content to reasoning, and templates read either.
  const reasoning = fields.reasoning ?? fields.reasoning_content;
  const entries = Object.entries({ ...fields, reasoning, reasoning_content: reasoning });
  return Object.fromEntries(entries.filter(([, value]) => typeof value === "string"));
}

export function readMessages(messages: unknown[]): ChatMessage[] {
  if (messages.length === 0) throw invalidParam("messages", "is empty. Give at least one");
  const pieces = messages.reduce((sum: number, message) => {
    const { content, tool_calls } = (message ?? {}) as Fields;
    return (
      sum + (Array.isArray(content) ? content.length || 1 : 1) + (Array.isArray(tool_calls) ? tool_calls.length : 0)
    );
  }, 0);
  checkSize("messages", pieces, "parts", LIMITS.messages);
  return messages.map((message, index) => {
    const at = `messages[${index}]`;
    const { role, content, tool_calls, function_call, ...rest } = parseBody(MESSAGE, message, at);
    if (role === "function") throw unsupportedParam(`${at}.role`, "calls that role tool");
    if (function_call) throw unsupportedParam(`${at}.function_call`, "calls it tool_calls");
    const text = Array.isArray(content)
      ? content.map((part, place) => readTextPart(part, `${at}.content[${place}]`)).join("\n")
      : parseBody(z.string(), content ?? (role === "assistant" ? "" : undefined), `${at}.content`);
    // Chat templates know OpenAI's developer role by its older name, system.
    return {
      ...readExtraFields(rest),
      role: role === "developer" ? "system" : role,
      content: text,
      ...(tool_calls && { tool_calls: tool_calls as ToolCall[] }),
    };
  });
}

export function checkChatTemplate({ tokenizer }: Service, addSpecialTokens: boolean | undefined): void {
  if (addSpecialTokens) throw unsupportedParam("add_special_tokens", "leaves a chat's special tokens to its template");
  if (tokenizer?.hasChatTemplate) return;
  throw new ApiError("invalid", "This model has no chat template. Send a prompt to /v1/completions.", "messages");
}
