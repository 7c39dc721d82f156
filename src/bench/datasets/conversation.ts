import type { Fields } from "../../json.ts";

/** The output length of a turn whose record gives neither a length nor an answer. */
export const DEFAULT_OUTPUT_TOKENS = 128;

/** The API that a record was written for. `messages` is Anthropic's. */
export type Api = "chat" | "completions" | "responses" | "messages" | "embeddings" | "rerank";

/** An image that the client reads or draws. It stands where a part has a URL: `image_url: { url: ImageSource }`. */
export type ImageSource =
  { kind: "file"; path: string } | { kind: "synthetic"; width: number; height: number; seed: number };

/** A part of a message's content, such as `{ type: "text", text }`, with its keys as written. */
export interface Part extends Fields {
  type: string;
}

/**
 * A message as written, with any other keys such as `tool_calls`. In a Responses body it is an item of `input`, and
 * some of those have no role.
 */
export interface Message extends Fields {
  role?: string;
  content?: string | Part[] | null;
}

/** What the user says, with whatever the record tells of its answer. */
export interface Turn {
  prompt: string;
  answer?: string | undefined;
  /** Lengths that the record states, in tokens. */
  promptTokens?: number | undefined;
  outputTokens?: number | undefined;
}

/** A record of any layout with text. */
export interface Conversation {
  /** What goes before the first prompt, such as a system message. */
  history: Message[];
  turns: [Turn, ...Turn[]];
}
