import { STATUS_CODES } from "node:http";
import type { Socket } from "node:net";
import type { Task } from "./task-queue.ts";
import type { Timetable } from "./timetable.ts";

export interface HttpRequest {
  method: string;
  path: string;
  /** Names are in lower case. */
  headers: Record<string, string>;
  body: string;
  arrivedMs: number;
}

const MAX_REQUEST_BYTES = 64 * 2 ** 20;
const MAX_HEAD_BYTES = 64 * 2 ** 10;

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

/**
 * Just enough HTTP/1.1, one request at a time. Reading only notes the time: node:http parses as it reads, which makes
 * the last of a thousand simultaneous requests seem to arrive later than its first token was due.
 */
export class Connection implements Task {
  dueMs = 0;
  readonly urgent = true;
  /** Hears that the client left before its answer ended. */
  onGone: (() => void) | undefined;
  readonly #socket: Socket;
  readonly #timetable: Timetable;
  readonly #handle: (request: HttpRequest, connection: Connection) => void;
  #unread: Buffer[] = [];
  #unreadBytes = 0;
  #neededBytes = 1;
  #arrivedMs = 0;
  #busy = false;
  #closesAfter = false;

  constructor(socket: Socket, timetable: Timetable, handle: (request: HttpRequest, connection: Connection) => void) {
    this.#socket = socket;
    this.#timetable = timetable;
    this.#handle = handle;
    socket.on("data", (bytes: Buffer) => {
      this.#arrivedMs = timetable.arrival();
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
    const request = this.#socket.destroyed ? undefined : this.#parse();
    if (request) this.#handle(request, this);
  }

  #readLater(): void {
    if (this.#busy || this.#unreadBytes < this.#neededBytes) return;
    this.#busy = true;
    this.dueMs = this.#arrivedMs;
    this.#timetable.add(this);
  }

  #parse(): HttpRequest | undefined {
    const bytes = this.#unread.length === 1 ? (this.#unread[0] as Buffer) : Buffer.concat(this.#unread);
    const headEnd = bytes.indexOf("\r\n\r\n");
    if (headEnd < 0) {
      const isText = (bytes[0] as number) >= 0x20;
      if (!isText || bytes.length > MAX_HEAD_BYTES) return this.#refuse(400, "The mock speaks plain HTTP/1.1 only.");
      return this.#waitFor(bytes.length + 1);
    }
    const [first = "", ...lines] = bytes.toString("latin1", 0, headEnd).split("\r\n");
    const [method = "", path = "", version] = first.split(" ");
    if (version !== "HTTP/1.1") return this.#refuse(505, "The mock speaks plain HTTP/1.1 only.");
    const headers: Record<string, string> = {};
    for (const line of lines) {
      const colon = line.indexOf(":");
      headers[line.slice(0, colon).toLowerCase()] = line.slice(colon + 1).trim();
    }
    const length = Number(headers["content-length"] ?? 0);
    if (headers["transfer-encoding"] || !Number.isInteger(length) || length < 0)
      return this.#refuse(411, "The mock needs a Content-Length.");
    if (length > MAX_REQUEST_BYTES) return this.#refuse(413, `The mock reads at most ${MAX_REQUEST_BYTES} bytes.`);
    const end = headEnd + 4 + length;
    if (bytes.length < end) {
      if (headers.expect) this.#socket.write("HTTP/1.1 100 Continue\r\n\r\n");
      return this.#waitFor(end);
    }
    this.#unread = end < bytes.length ? [bytes.subarray(end)] : [];
    this.#unreadBytes -= end;
    this.#neededBytes = 1;
    this.#closesAfter = headers.connection?.toLowerCase() === "close";
    return { method, path, headers, body: bytes.toString("utf8", headEnd + 4, end), arrivedMs: this.#arrivedMs };
  }

  #waitFor(bytes: number): undefined {
    this.#neededBytes = bytes;
    this.#busy = false;
  }

  #refuse(status: number, message: string): undefined {
    this.write(response(status, errorBody(status, message)));
    this.close();
  }
}
