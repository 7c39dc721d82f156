import { once } from "node:events";
import type { OutgoingHttpHeaders } from "node:http";
import { setImmediate as nextTurn } from "node:timers/promises";
import type { FastifyReply } from "fastify";
import { type ApiError, toApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { CHARACTERS_PER_TURN, joinPieces, jsonPieces } from "./json-response.ts";
import { closeSignal } from "./protocol.ts";

const HEADERS = {
  "content-type": "text/event-stream; charset=utf-8",
  "cache-control": "no-cache",
  // Without this, nginx buffers the stream.
  "x-accel-buffering": "no",
};

/** The pieces of one event. `value` is anything that `jsonPieces` takes. */
export function* dataEvent(value: unknown): Generator<string> {
  yield "data: ";
  yield* jsonPieces(value);
  yield "\n\n";
}

/** Each method gives its events in pieces, which are made only as the socket takes them. */
export interface EventFormat<Item> {
  /** The events for one item. There may be none. */
  events(item: Item): Iterable<string>;
  /** The events after the last item of a successful stream. */
  end?(): Iterable<string>;
  /** The events that end a stream which fails after its HTTP status has been sent. */
  failure(apiError: ApiError): Iterable<string>;
}

/**
 * Responds with server-sent events. Headers are sent with the first event, so an earlier failure is thrown and gets its
 * proper HTTP status. For backpressure, the next piece is made only when the socket has room.
 */
export async function sendEvents<Item>(
  reply: FastifyReply,
  items: AsyncIterable<Item>,
  format: EventFormat<Item>,
): Promise<void> {
  const response = reply.raw;
  const signal = closeSignal(reply.request.socket);
  const begin = () => {
    if (response.headersSent) return;
    reply.hijack();
    response.writeHead(200, { ...(reply.getHeaders() as OutgoingHttpHeaders), ...HEADERS });
  };
  let last: Iterable<string>;
  try {
    for await (const item of items) {
      for (const text of joinPieces(format.events(item))) {
        begin();
        if (!response.write(text)) {
          response.setTimeout(LIMITS.clientTimeoutMs);
          await once(response, "drain", { signal });
          response.setTimeout(0);
        }
        if (text.length >= CHARACTERS_PER_TURN) await nextTurn();
      }
    }
    last = format.end?.() ?? [];
  } catch (error) {
    if (!response.headersSent) throw error;
    last = format.failure(toApiError(error));
  }
  begin();
  response.setTimeout(LIMITS.clientTimeoutMs).end([...last].join(""));
}
