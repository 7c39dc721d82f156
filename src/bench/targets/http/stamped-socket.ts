import { isIP, connect as netConnect, type Socket } from "node:net";
import { Duplex } from "node:stream";
import { connect as tlsConnect } from "node:tls";
import type { ResponseListener } from "../protocol.ts";
import type { ReadLag } from "../read-lag.ts";
import type { ParseQueue, Unparsed } from "./parse-queue.ts";

/** What the sockets of one thread share. */
export interface SocketContext {
  url: URL;
  insecure: boolean;
  parseQueue: ParseQueue;
  readLag: ReadLag;
}

type Listener = Pick<ResponseListener, "stamp" | "connected"> & {
  /** Each chunk is parsed at once, as for a request that will cancel. */
  readonly isUrgent?: boolean;
};

/** The connection was never made, so the server has not seen the request. */
export class ConnectError extends Error {}

const READ_BUFFER = Buffer.allocUnsafeSlow(64 << 10);
const FIRST_CAPACITY = 2048;
/** A request goes out in one write. A larger one, as with images, is not worth copying for that. */
const MAX_JOINED_BYTES = 64 << 10;
const NO_BYTES = Buffer.alloc(0);
const [LF, CR, CLOSING_BRACE] = [10, 13, 125];

/** Whether a read ends as a JSON event in an HTTP chunk does: `}\n\n\r\n`. A wrong guess only moves the parsing. */
function looksUnfinished(length: number): boolean {
  return READ_BUFFER[length - 5] === CLOSING_BRACE && READ_BUFFER[length - 4] === LF && READ_BUFFER[length - 2] === CR;
}

/**
 * The socket that undici is given, which keeps it off the timed path. What undici writes is held until `send`. What the
 * network delivers is stamped and put by, and undici reads it later, one stamped piece at a time.
 */
export class StampedSocket extends Duplex implements Unparsed {
  readonly #context: SocketContext;
  #network: Socket | undefined;
  #connecting: Promise<void> | undefined;
  #held: Buffer[] = [];
  /** Set from `send` until `idle`. */
  #listener: Listener | undefined;
  #sentMs = 0;
  #received: Buffer = NO_BYTES;
  #receivedLength = 0;
  /** Three numbers a read: where it ends in `#received`, its time, and its lag. */
  readonly #stamps: number[] = [];
  #stampsLength = 0;
  #piece: Buffer | null = null;
  /** How the network went away, until undici has been told. */
  #closure: Error | "end" | undefined;
  #closedMs = 0;

  constructor(context: SocketContext) {
    super();
    this.#context = context;
  }

  /** Connects if need be, and gives a promise while that lasts. It never rejects: `send` tries again, and reports. */
  open(): Promise<void> | undefined {
    if (!this.#network) this.#connect();
    return this.#connecting;
  }

  send(listener: Listener): void {
    this.#listener = listener;
    if (this.open()) this.#sentMs = performance.now();
    for (const bytes of this.#held) this.#network?.write(bytes);
    this.#held = [];
  }

  /** The response is over. From here on a closed connection is no fault, and is made again when needed. */
  idle(): void {
    this.#listener = undefined;
  }

  parse(): void {
    const bytes = Buffer.from(this.#received.subarray(0, this.#receivedLength));
    const stamps = this.#stamps;
    const stampsLength = this.#stampsLength;
    this.#context.parseQueue.bytes -= bytes.length;
    this.#receivedLength = 0;
    this.#stampsLength = 0;
    for (let at = 0, start = 0; at < stampsLength && this.#listener; at += 3) {
      const end = stamps[at] as number;
      this.#listener.stamp(stamps[at + 1] as number, stamps[at + 2] as number);
      this.#piece = bytes.subarray(start, end);
      this.emit("readable");
      start = end;
    }
    const closure = this.#closure;
    this.#closure = undefined;
    if (!closure || !this.#listener || this.destroyed) return;
    this.#listener.stamp(this.#closedMs, 0);
    if (closure === "end") this.emit("end");
    else this.destroy(closure);
  }

  /** A stream's own buffer would join the pieces, and deliver them on a later tick than their stamps. */
  override read(): Buffer | null {
    const piece = this.#piece;
    this.#piece = null;
    return piece;
  }

  override _read(): void {}

  override _writev(chunks: { chunk: Buffer }[], done: () => void): void {
    const held = [...this.#held, ...chunks.map(({ chunk }) => chunk)];
    const bytes = held.reduce((sum, { length }) => sum + length, 0);
    this.#held = bytes > MAX_JOINED_BYTES ? held : [Buffer.concat(held)];
    done();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#listener = undefined;
    this.#disconnect();
    done(error);
  }

  #connect(): void {
    const { url, insecure } = this.#context;
    const secure = url.protocol === "https:";
    const host = url.hostname.replace(/^\[|\]$/g, "");
    const onread = { buffer: READ_BUFFER, callback: this.#onRead };
    const options = { host, port: Number(url.port) || (secure ? 443 : 80), onread };
    const network = secure
      ? tlsConnect({ ...options, servername: isIP(host) ? undefined : host, rejectUnauthorized: !insecure })
      : netConnect(options);
    this.#network = network.setNoDelay();
    this.#connecting = new Promise((resolve) => {
      const lost = (error?: Error) => {
        resolve();
        if (this.#network !== network) return;
        this.#closure = this.#connecting ? new ConnectError("", { cause: error }) : (error ?? "end");
        this.#closedMs = performance.now();
        this.#disconnect();
        if (this.#listener) this.#context.parseQueue.soon(this);
        else this.#closure = undefined;
      };
      network.on("error", lost).on("end", lost);
      network.once(secure ? "secureConnect" : "connect", () => {
        this.#connecting = undefined;
        this.#listener?.connected(performance.now() - this.#sentMs);
        resolve();
      });
    });
  }

  #disconnect(): void {
    this.#network?.destroy();
    this.#network = undefined;
    this.#connecting = undefined;
  }

  /** This is the only work done for a chunk on the timed path. */
  readonly #onRead = (length: number): boolean => {
    const nowMs = performance.now();
    const { parseQueue, readLag } = this.#context;
    if (!this.#listener) {
      // Unasked, a server only says that it is closing.
      this.#disconnect();
      return false;
    }
    const start = this.#receivedLength;
    const end = start + length;
    if (end > this.#received.length) {
      const grown = Buffer.allocUnsafeSlow(Math.max(FIRST_CAPACITY, 2 * end));
      this.#received.copy(grown, 0, 0, start);
      this.#received = grown;
    }
    READ_BUFFER.copy(this.#received, start, 0, length);
    this.#receivedLength = end;
    this.#stamps[this.#stampsLength++] = end;
    this.#stamps[this.#stampsLength++] = nowMs;
    this.#stamps[this.#stampsLength++] = readLag.at(nowMs);
    parseQueue.bytes += length;
    if (!looksUnfinished(length) || this.#listener.isUrgent) parseQueue.soon(this);
    else if (start === 0) parseQueue.later(this);
    return true;
  };
}
