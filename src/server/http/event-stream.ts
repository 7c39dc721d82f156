import { once } from "node:events";
import type { OutgoingHttpHeaders } from "node:http";
import type { FastifyReply } from "fastify";
import { type ApiError, toApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { closeSignal } from "./protocol.ts";

const HEADERS = {
  "content-type": "text/event-stream; charset=utf-8",
  "cache-control": "no-cache",
  // Without this, nginx buffers the stream.
  "x-accel-buffering": "no",
};

export function dataEvent(value: unknown): string {
  return `data: ${JSON.stringify(value)}\n\n`;
}

export interface EventFormat<Item> {
  /** The events for one item, as one string. It may be empty. */
  events(item: Item): string;
  /** The events after the last item of a successful stream. */
  end?(): string;
  /** The events that end a stream which fails after its HTTP status has been sent. */
  failure(apiError: ApiError): string;
}

/**
 * Responds with server-sent events. Headers are sent with the first event, so an earlier failure is thrown and gets its
 * proper HTTP status. For backpressure, the next item is taken only when the socket has room.
 */
export async function sendEvents<Item>(
  reply: FastifyReply,
  items: AsyncIterable<Item>,
  format: EventFormat<Item>,
): Promise<void> {
  const response = reply.raw;
  const signal = closeSignal(reply.request.socket);
  let unwritten = "";
  const begin = () => {
    if (response.headersSent) return;
    reply.hijack();
    response.writeHead(200, { ...(reply.getHeaders() as OutgoingHttpHeaders), ...HEADERS });
  };
  const flush = () => {
    if (unwritten !== "") response.write(unwritten);
    unwritten = "";
  };
  try {
    for await (const item of items) {
      const events = format.events(item);
      if (events === "") continue;
      begin();
      // Write once per turn of the event loop, so that a server that lags behind its engine makes fewer system calls.
      if (unwritten === "") setImmediate(flush);
      unwritten += events;
      if (unwritten.length >= response.writableHighWaterMark) flush();
      if (!response.writableNeedDrain) continue;
      response.setTimeout(LIMITS.clientTimeoutMs);
      await once(response, "drain", { signal });
      response.setTimeout(0);
    }
    unwritten += format.end?.() ?? "";
  } catch (error) {
    if (!response.headersSent) throw error;
    unwritten += format.failure(toApiError(error));
  }
  begin();
  response.setTimeout(LIMITS.clientTimeoutMs).end(unwritten);
  unwritten = "";
}
