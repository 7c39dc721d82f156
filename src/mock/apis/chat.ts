// OpenAI's chat and completions.
import { type Section, wholeText } from "../answer.ts";
import { errorFields } from "../wire.ts";
import { type CreateEncoder, countReasoning } from "./encoder.ts";

const CREATED = Math.floor(Date.now() / 1000);

export const chatEncoder: CreateEncoder = ({ id, request, promptTokens, cachedTokens }, answer, settings) => {
  const isChat = request.api === "chat";
  const { model } = request;
  const event = (choices: object[], usage?: object) => {
    const object = isChat ? `chat.completion${request.stream ? ".chunk" : ""}` : "text_completion";
    return { id: "mock", object, created: CREATED, model, choices, usage };
  };
  const reasoning = countReasoning(answer);
  const usageAt = (tokens: number) => ({
    prompt_tokens: promptTokens,
    completion_tokens: tokens,
    total_tokens: promptTokens + tokens,
    prompt_tokens_details: cachedTokens === undefined ? undefined : { cached_tokens: cachedTokens },
    completion_tokens_details: reasoning > 0 ? { reasoning_tokens: Math.min(reasoning, tokens) } : undefined,
  });
  function fieldsOf({ kind, name }: Section, text: string, opens: boolean): object {
    if (kind !== "call") return kind === "reasoning" ? { reasoning_content: text } : { content: text };
    const call = opens
      ? { id: `call_${id}`, type: "function", function: { name, arguments: text } }
      : { function: { arguments: text } };
    return { tool_calls: [{ index: 0, ...call }] };
  }
  const announcesRole = isChat && settings.roleEventMs !== undefined;

  return {
    opening: () =>
      announcesRole ? [event([{ index: 0, delta: { role: "assistant", content: "" }, finish_reason: null }])] : [],
    chunk({ section, text, tokens, opens }, soFar, isFinal) {
      const role = soFar === tokens && !announcesRole ? "assistant" : undefined;
      const output = isChat ? { delta: { role, ...fieldsOf(section, text, opens) } } : { text };
      const hasUsage = settings.usage === "every" || (settings.usage === "finish" && isFinal);
      const choice = { index: 0, ...output, finish_reason: isFinal ? answer.finish : null };
      return [event([choice], hasUsage ? usageAt(soFar) : undefined)];
    },
    closing: () =>
      settings.usage === "last" && request.wantsUsage ? [event([], usageAt(answer.tokens)), "[DONE]"] : ["[DONE]"],
    error: (message) => [errorFields(500, message), "[DONE]"],
    whole() {
      const message: { role: string; content: string | null } = { role: "assistant", content: null };
      for (const section of answer.sections) {
        const text = wholeText(section);
        Object.assign(
          message,
          fieldsOf(section, section.kind === "answer" ? (message.content ?? "") + text : text, true),
        );
      }
      const choice = { index: 0, ...(isChat ? { message } : { text: message.content }), finish_reason: answer.finish };
      return event([choice], settings.usage === "none" ? undefined : usageAt(answer.tokens));
    },
  };
};
