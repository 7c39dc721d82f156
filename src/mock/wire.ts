// HTTP responses and server-sent events, as bytes.
import { STATUS_CODES } from "node:http";
import type { Api } from "../bench/apis.ts";
import { messageOf } from "../errors.ts";
import type { Event } from "./apis/encoder.ts";
import { ApiError } from "./request.ts";
import type { MockSettings } from "./settings.ts";

export const BODY_END = Buffer.from("0\r\n\r\n");

type Headers = Record<string, string | number>;

function responseHead(status: number, headers: Headers): string {
  let head = `HTTP/1.1 ${status} ${STATUS_CODES[status] ?? "Error"}\r\n`;
  for (const name in headers) head += `${name}: ${headers[name]}\r\n`;
  return `${head}\r\n`;
}

export function response(status: number, body: string, headers: Headers = {}): Buffer {
  const all = { "content-type": "application/json", ...headers, "content-length": Buffer.byteLength(body) };
  return Buffer.from(responseHead(status, all) + body);
}

export function streamHead(headers: Headers): Buffer {
  return Buffer.from(
    responseHead(200, { "content-type": "text/event-stream", ...headers, "transfer-encoding": "chunked" }),
  );
}

export function errorFields(status: number, message: string, api?: Api) {
  const type = status === 429 ? "rate_limit_error" : status < 500 ? "invalid_request_error" : "server_error";
  if (api === "messages") return { type: "error", error: { type: status < 500 ? type : "api_error", message } };
  return { error: { message, type, param: null, code: status } };
}

export function errorResponse(error: unknown, api?: Api, headers?: Headers): Buffer {
  const status = error instanceof ApiError ? error.status : 500;
  return response(status, JSON.stringify(errorFields(status, messageOf(error), api)), headers);
}

/** Each event is an HTTP chunk. */
export function frameEvents(events: Event[], framing: MockSettings["framing"]): Buffer {
  const end = framing.includes("crlf") ? "\r\n" : "\n";
  const colon = framing.includes("no-space") ? ":" : ": ";
  const comments = framing.includes("comments") ? `: ping${end}${end}: a comment inside an event${end}` : "";
  const texts = events.map((event) => {
    if (event === "[DONE]") return `${comments}data${colon}${event}${end}${end}`;
    const name = event.type ? `event${colon}${event.type}${end}` : "";
    return `${comments}${name}data${colon}${JSON.stringify(event)}${end}${end}`;
  });
  if (!framing.includes("split"))
    return Buffer.from(texts.map((text) => `${Buffer.byteLength(text).toString(16)}\r\n${text}\r\n`).join(""));
  // With an HTTP chunk for each byte, a client's parser meets every split, however TCP joins the writes.
  return Buffer.from(Buffer.from(texts.join("")).toString("latin1").replace(/./gs, "1\r\n$&\r\n"), "latin1");
}
