import type { Fields } from "../../json.ts";
import type { Api } from "../apis.ts";
import type { NAMES } from "./fields.ts";

/** The output length of a turn whose record gives neither a length nor an answer. */
export const DEFAULT_OUTPUT_TOKENS = 128;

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

/** Texts or token ids to embed, or documents to rerank against `query`. */
export interface Inputs {
  inputs: (string | number[])[];
  query?: string;
}

/** One request of a conversation, with whatever the record tells of its answer. */
export interface Turn {
  /** What the user says, where the turn is only that. Otherwise the messages that it adds, or its inputs. */
  prompt: string | Message[] | Inputs;
  answer?: string | undefined;
  /** Lengths that the record states, in tokens. */
  promptTokens?: number | undefined;
  outputTokens?: number | undefined;
  /** It starts with the recorded tool call that its results answer, which stands in for the server's last answer. */
  followsToolCall?: boolean;
  /** Request fields of this turn alone. */
  fields?: Fields;
  /** When it arrived, in the field's own unit unless it is a date. */
  time?: { field: TimeField; value: unknown };
  /** Think time before it. */
  delayMs?: number;
}

export type TimeField = (typeof NAMES.time)[number];

/** A record of any layout but a trace's. */
export interface Conversation {
  /** What goes before the first prompt, such as a system message. */
  history: Message[];
  turns: [Turn, ...Turn[]];
  api?: Api;
  /** Request fields of every turn. */
  fields?: Fields;
  /** Rows with the same session are sent one after another. */
  session?: string;
  /** As a later row of a session, it follows the earlier turns and their answers. Otherwise it is sent alone. */
  continues?: boolean;
  /** Think time after its last turn. */
  delayAfterMs?: number;
}
