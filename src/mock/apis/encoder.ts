import type { Answer, Chunk } from "../answer.ts";
import type { MockRequest } from "../request.ts";
import type { Fault, MockSettings } from "../settings.ts";

/** All that decides one response. */
export interface Plan {
  /** Unique among the mock's requests. Events do not have it, so that requests can share their bytes. */
  id: string;
  request: MockRequest;
  fault: Fault | undefined;
  promptTokens: number;
  cachedTokens: number | undefined;
}

/** A server-sent event. One with a `type` is named after it. */
export type Event = "[DONE]" | { type?: string; [key: string]: unknown };

/** Spells one answer in an API. It is called in the order of the stream. */
export interface Encoder {
  /** The events before any token. */
  opening(): Event[];
  /** `soFar` counts the tokens up to the end of this chunk. `isFinal` says that a finish follows it. */
  chunk(chunk: Chunk, soFar: number, isFinal: boolean): Event[];
  /** Called in place of `chunk` where another request has made the same bytes. */
  skip?(): void;
  closing(): Event[];
  error(message: string): Event[];
  /** The body of an answer that is not streamed. */
  whole(): object;
}

export type CreateEncoder = (plan: Plan, answer: Answer, settings: MockSettings) => Encoder;

export function countReasoning({ sections }: Answer): number {
  return sections.find(({ kind }) => kind === "reasoning")?.tokens ?? 0;
}
