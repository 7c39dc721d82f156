import { STATUS_CODES } from "node:http";
import type { Socket } from "node:net";
import { messageOf } from "../errors.ts";
import { parseHead, type RequestHead } from "./head.ts";
import { ApiError } from "./request.ts";
import type { Task, TimerQueue } from "./timer-queue.ts";

export interface HttpRequest extends RequestHead {
  body: string;
  arrivedMs: number;
}

export function responseHead(status: number, type: string, length?: number): string {
  const framing = length === undefined ? "transfer-encoding: chunked" : `content-length: ${length}`;
  return `HTTP/1.1 ${status} ${STATUS_CODES[status] ?? "Error"}\r\ncontent-type: ${type}\r\n${framing}\r\n\r\n`;
}

export function response(status: number, body: string, type = "application/json"): Buffer {
  return Buffer.from(responseHead(status, type, Buffer.byteLength(body)) + body);
}

export function errorBody(status: number, message: string): string {
  const type = status < 500 ? "invalid_request_error" : "server_error";
  return JSON.stringify({ error: { message, type, param: null, code: status } });
}

export function errorResponse(error: unknown): Buffer {
  const status = error instanceof ApiError ? error.status : 500;
  return response(status, errorBody(status, messageOf(error)));
}

/**
 * Just enough HTTP/1.1, one request at a time. Reading only notes the time: node:http parses as it reads, which makes
 * the last of a thousand simultaneous requests seem to arrive later than its first token was due.
 */
export class Connection implements Task {
  dueMs = 0;
  readonly urgent = true;
  /** Called if the client disconnects before its response has ended. */
  onGone: (() => void) | undefined;
  readonly #socket: Socket;
  readonly #timers: TimerQueue;
  readonly #handle: (request: HttpRequest, connection: Connection) => void;
  #unread: Buffer[] = [];
  #unreadBytes = 0;
  #neededBytes = 1;
  #arrivedMs = 0;
  #busy = false;
  #closesAfter = false;

  constructor(socket: Socket, timers: TimerQueue, handle: (request: HttpRequest, connection: Connection) => void) {
    this.#socket = socket;
    this.#timers = timers;
    this.#handle = handle;
    socket.on("data", (bytes: Buffer) => {
      this.#arrivedMs = timers.arrival();
      this.#unread.push(bytes);
      this.#unreadBytes += bytes.length;
      this.#readLater();
    });
    // A client that resets its connection has only left.
    socket.on("error", () => {}).on("close", () => this.onGone?.());
  }

  write(bytes: Buffer): void {
    this.#socket.write(bytes);
  }

  /** The answer is whole, and the next request may come. */
  finish(): void {
    this.onGone = undefined;
    if (this.#closesAfter) {
      this.#socket.end();
      return;
    }
    this.#busy = false;
    this.#readLater();
  }

  reply(bytes: Buffer): void {
    this.write(bytes);
    this.finish();
  }

  close(): void {
    this.#closesAfter = true;
    this.finish();
  }

  run(): void {
    if (this.#socket.destroyed) return;
    try {
      const request = this.#parse();
      if (request) this.#handle(request, this);
    } catch (error) {
      this.write(errorResponse(error));
      this.close();
    }
  }

  #readLater(): void {
    if (this.#busy || this.#unreadBytes < this.#neededBytes) return;
    this.#busy = true;
    this.dueMs = this.#arrivedMs;
    this.#timers.add(this);
  }

  #parse(): HttpRequest | undefined {
    const bytes = this.#unread.length === 1 ? (this.#unread[0] as Buffer) : Buffer.concat(this.#unread);
    const found = parseHead(bytes);
    if (!found) return this.#waitFor(bytes.length + 1);
    const { head, start, end } = found;
    if (bytes.length < end) {
      if (head.headers.expect) this.#socket.write("HTTP/1.1 100 Continue\r\n\r\n");
      return this.#waitFor(end);
    }
    this.#unread = end < bytes.length ? [bytes.subarray(end)] : [];
    this.#unreadBytes -= end;
    this.#neededBytes = 1;
    this.#closesAfter = head.headers.connection?.toLowerCase() === "close";
    return { ...head, body: bytes.toString("utf8", start, end), arrivedMs: this.#arrivedMs };
  }

  #waitFor(bytes: number): undefined {
    this.#neededBytes = bytes;
    this.#busy = false;
  }
}
