import type { BenchPrompt, Message } from "./types.ts";

function textsInMessage({ content }: Message): string[] {
  if (typeof content === "string") return [content];
  return (content ?? []).flatMap(({ text }) => (typeof text === "string" ? [text] : []));
}

/** The plain text of a prompt, in order. Images, tool calls and token ids are left out. */
export function textsIn(prompt: BenchPrompt): string[] {
  if (typeof prompt === "string") return [prompt];
  if (prompt instanceof Int32Array) return [];
  if (Array.isArray(prompt)) return prompt.flatMap(textsInMessage);
  return [prompt.query, ...prompt.inputs].filter((input) => typeof input === "string");
}
