import type { Socket } from "node:net";
import { decodeBody, ReadCopier, slicePieces } from "./body.ts";
import { parseHead, type RequestHead } from "./head.ts";
import type { Task, TimerQueue } from "./timer-queue.ts";
import { errorResponse } from "./wire.ts";

export interface HttpRequest extends RequestHead {
  body: string;
  arrivedMs: number;
}

/**
 * Just enough HTTP/1.1, one request at a time. Reading only notes the time: node:http parses as it reads, which makes
 * the last of a thousand simultaneous requests seem to arrive later than its first token was due.
 */
export class Connection implements Task {
  dueMs = 0;
  readonly kind = "parse";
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
    const copier = new ReadCopier();
    socket.on("data", (bytes: Buffer) => {
      this.#arrivedMs = timers.arrival();
      copier.copy(bytes, this.#unread);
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
    const [pieces, length] = [this.#unread, this.#unreadBytes];
    // The head is nearly always in the first read, and a body may be megabytes to copy.
    const found = parseHead(pieces[0] as Buffer) ?? parseHead(Buffer.concat(pieces));
    if (!found) return this.#waitFor(length + 1);
    const { head, start, end } = found;
    if (length < end) {
      if (head.headers.expect) this.#socket.write("HTTP/1.1 100 Continue\r\n\r\n");
      return this.#waitFor(end);
    }
    this.#unread = end < length ? slicePieces(pieces, end, length) : [];
    this.#unreadBytes -= end;
    this.#neededBytes = 1;
    this.#closesAfter = head.headers.connection?.toLowerCase() === "close";
    const { method, path, headers } = head;
    const body = decodeBody(pieces, start, end);
    return { method, path, headers, body, arrivedMs: this.#arrivedMs };
  }

  #waitFor(bytes: number): undefined {
    this.#neededBytes = bytes;
    this.#busy = false;
  }
}
