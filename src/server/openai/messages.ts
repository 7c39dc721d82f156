import { z } from "zod";
import type { ChatTemplateKwargs } from "../../engine/text/chat-template.ts";
import type { ChatMessage } from "../../engine/types.ts";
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

/** The fields that steer the chat template. */
export const TEMPLATE_FIELDS = {
  add_generation_prompt: flag,
  enable_thinking: flag,
  chat_template_kwargs: z
    .record(z.string(), z.unknown())
    .refine((variables) => JSON.stringify(variables).length <= LIMITS.templateVariables, {
      error: `at most ${LIMITS.templateVariables} characters of JSON`,
    })
    .optional(),
};

export function readTemplateVariables(body: z.output<z.ZodObject<typeof TEMPLATE_FIELDS>>): ChatTemplateKwargs {
  const { add_generation_prompt = true, enable_thinking, chat_template_kwargs = {} } = body;
  // In transformers these two are options, not variables. A template would ignore them.
  const { chat_template, continue_final_message } = chat_template_kwargs;
  refuseUnsupported(withoutNulls({ chat_template, continue_final_message }));
  return { add_generation_prompt, ...(enable_thinking !== undefined && { enable_thinking }), ...chat_template_kwargs };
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
    const content = (message as { content?: unknown } | null)?.content;
    return sum + (Array.isArray(content) ? content.length || 1 : 1);
  }, 0);
  checkSize("messages", pieces, "parts", LIMITS.messages);
  return messages.map((message, index) => {
    const at = `messages[${index}]`;
    const { role, content, tool_calls, function_call, ...rest } = parseBody(MESSAGE, message, at);
    if (role === "tool" || role === "function")
      throw unsupportedParam(`${at}.role`, `does not call tools, so it has no role ${role}`);
    if (tool_calls?.length) throw unsupportedParam(`${at}.tool_calls`, "does not call tools");
    if (function_call) throw unsupportedParam(`${at}.function_call`, "does not call tools");
    const text = Array.isArray(content)
      ? content.map((part, place) => readTextPart(part, `${at}.content[${place}]`)).join("\n")
      : parseBody(z.string(), content ?? (role === "assistant" ? "" : undefined), `${at}.content`);
    // Chat templates know OpenAI's developer role by its older name, system.
    return { ...readExtraFields(rest), role: role === "developer" ? "system" : role, content: text };
  });
}

export function checkChatTemplate({ tokenizer }: Service, addSpecialTokens: boolean | undefined): void {
  if (addSpecialTokens) throw unsupportedParam("add_special_tokens", "leaves a chat's special tokens to its template");
  if (tokenizer?.hasChatTemplate) return;
  throw new ApiError("invalid", "This model has no chat template. Send a prompt to /v1/completions.", "messages");
}
