import { once } from "node:events";
import type { OutgoingHttpHeaders } from "node:http";
import type { FastifyReply } from "fastify";
import { type ApiError, toApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { closeSignal } from "./protocol.ts";

const HEADERS = {
  "content-type": "text/event-stream; charset=utf-8",
  "cache-control": "no-cache",
  // Or nginx would hold the stream back.
  "x-accel-buffering": "no",
};

export function dataEvent(value: unknown): string {
  return `data: ${JSON.stringify(value)}\n\n`;
}

export interface EventFormat<Item> {
  /** The events of one item, joined. It may be empty. */
  events(item: Item): string;
  /** What follows the last item of a stream that went well. */
  end?(): string;
  /** What ends a stream that fails after its status has been sent. */
  failure(apiError: ApiError): string;
}

/**
 * Answers with server-sent events. Nothing is sent before the first event, so an earlier failure is thrown and gets a
 * true status. The next item is taken only when the client has room for it.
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
      // One write for each turn of the event loop, so that a server that falls behind its engine makes fewer system calls.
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
