// OpenAI's Responses.
import { type Section, wholeText } from "../answer.ts";
import { type CreateEncoder, countReasoning, type Event } from "./encoder.ts";

/** The name of each kind of text in its events. */
const NAMES = { reasoning: "reasoning_text", answer: "output_text", call: "function_call_arguments" };

function partOf({ kind }: Section, text: string): object {
  return { type: NAMES[kind], text, annotations: kind === "answer" ? [] : undefined };
}

export const responsesEncoder: CreateEncoder = ({ id, request, promptTokens, cachedTokens }, answer, settings) => {
  const { sections, tokens, finish } = answer;
  const created_at = Math.floor(Date.now() / 1000);
  const response = (status: string, fields: object) => ({
    id,
    object: "response",
    created_at,
    model: request.model,
    parallel_tool_calls: true,
    tool_choice: "auto",
    tools: [],
    status,
    ...fields,
  });
  const status = finish === "length" ? "incomplete" : "completed";
  let sequence = 0;
  let index = -1;
  const event = (name: string, fields: object): Event => ({
    type: `response.${name}`,
    sequence_number: sequence++,
    ...fields,
  });
  const inItem = (name: string, fields: object) =>
    event(name, { item_id: `item_${index}`, output_index: index, content_index: 0, ...fields });

  function itemOf(section: Section, at: number, isDone: boolean): object {
    const text = isDone ? wholeText(section) : "";
    const itemId = `item_${at}`;
    const status = isDone ? "completed" : "in_progress";
    if (section.kind === "call")
      return { id: itemId, status, type: "function_call", call_id: `call_${id}`, name: section.name, arguments: text };
    const content = isDone ? [partOf(section, text)] : [];
    return section.kind === "answer"
      ? { id: itemId, status, type: "message", role: "assistant", content }
      : { id: itemId, status, type: "reasoning", summary: [], content };
  }

  function openItem(section: Section): Event[] {
    const added = event("output_item.added", { output_index: ++index, item: itemOf(section, index, false) });
    return section.kind === "call" ? [added] : [added, inItem("content_part.added", { part: partOf(section, "") })];
  }

  function closeItem(): Event[] {
    const section = sections[index];
    if (!section) return [];
    const [done, text] = [`${NAMES[section.kind]}.done`, wholeText(section)];
    const inside =
      section.kind === "call"
        ? [inItem(done, { name: section.name, arguments: text })]
        : [inItem(done, { text, logprobs: [] }), inItem("content_part.done", { part: partOf(section, text) })];
    return [...inside, event("output_item.done", { output_index: index, item: itemOf(section, index, true) })];
  }

  function whole() {
    const usage = {
      input_tokens: promptTokens,
      input_tokens_details: { cached_tokens: cachedTokens },
      output_tokens: tokens,
      output_tokens_details: { reasoning_tokens: countReasoning(answer) },
      total_tokens: promptTokens + tokens,
    };
    return response(status, {
      incomplete_details: finish === "length" ? { reason: "max_output_tokens" } : null,
      output: sections.map((section, at) => itemOf(section, at, true)),
      usage: settings.usage === "none" ? null : usage,
    });
  }

  return {
    opening: () =>
      ["created", "in_progress"].map((name) => event(name, { response: response("in_progress", { output: [] }) })),
    chunk({ section, text, opens }) {
      const start = opens ? [...closeItem(), ...openItem(section)] : [];
      return [...start, inItem(`${NAMES[section.kind]}.delta`, { delta: text, logprobs: [] })];
    },
    skip: () => void sequence++,
    closing: () => [...closeItem(), event(status, { response: whole() })],
    error: (message) => [
      event("failed", {
        response: response("failed", { output: [], error: { code: "server_error", message } }),
      }),
    ],
    whole,
  };
};
