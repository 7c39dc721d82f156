import { connect as netConnect, type Socket } from "node:net";
import { Duplex } from "node:stream";
import { connect as tlsConnect } from "node:tls";
import type { ProxyServer } from "../../../proxy.ts";
import type { ResponseListener } from "../protocol.ts";
import type { ReadLag } from "../read-lag.ts";
import type { ParseQueue, Unparsed } from "./parse-queue.ts";
import { connectThroughProxy, socketOptions } from "./proxy.ts";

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
function looksUnfinished(read: Uint8Array, length: number): boolean {
  return read[length - 5] === CLOSING_BRACE && read[length - 4] === LF && read[length - 2] === CR;
}

/**
 * The socket that undici is given, which keeps it off the timed path. What undici writes is held until `send`. What the
 * network delivers is timestamped and buffered, and undici reads it later, one stamped piece at a time.
 */
export class StampedSocket extends Duplex implements Unparsed {
  readonly #context: SocketContext;
  readonly #proxy: ProxyServer | undefined;
  /** Stands for the current connection, from its start until it is lost. */
  #attempt: AbortController | undefined;
  #network: Socket | undefined;
  #connecting: Promise<void> | undefined;
  #held: Buffer[] = [];
  /** Whether a response has come on this connection. */
  #isUsed = false;
  /** A request on a used connection to a forwarding proxy, until its response starts. */
  #resendable: Buffer[] | undefined;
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

  constructor(context: SocketContext, proxy: ProxyServer | undefined) {
    super();
    this.#context = context;
    this.#proxy = proxy;
  }

  /** Connects if need be, and gives a promise while that lasts. It never rejects: `send` tries again, and reports. */
  open(): Promise<void> | undefined {
    if (!this.#attempt) this.#connect();
    return this.#connecting;
  }

  send(listener: Listener): void {
    this.#listener = listener;
    if (this.open()) this.#sentMs = performance.now();
    if (this.#proxy && this.#isUsed && this.#context.url.protocol === "http:") this.#resendable = this.#held;
    this.#flush();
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

  #flush(): void {
    if (!this.#network) return;
    if (this.#held.length === 1) this.#network.write(this.#held[0] as Buffer);
    else {
      this.#network.cork();
      for (const bytes of this.#held) this.#network.write(bytes);
      this.#network.uncork();
    }
    this.#held = [];
  }

  /**
   * Some proxies close a connection after each response without saying so, and the next request races the close. It is
   * sent again, as curl does. This hides no failure of the server, for which a forwarding proxy answers with a status.
   */
  #resend(): boolean {
    const [request, listener] = [this.#resendable, this.#listener];
    if (!request || !listener) return false;
    this.#disconnect();
    this.#held = request;
    this.send(listener);
    return true;
  }

  #connect(): void {
    const { url, insecure } = this.#context;
    const attempt = new AbortController();
    this.#attempt = attempt;
    this.#connecting = new Promise((resolve) => {
      const lost = (error?: Error) => {
        resolve();
        if (this.#attempt !== attempt || this.#resend()) return;
        this.#closure = this.#connecting ? new ConnectError("", { cause: error }) : (error ?? "end");
        this.#closedMs = performance.now();
        this.#disconnect();
        if (this.#listener) this.#context.parseQueue.soon(this);
        else this.#closure = undefined;
      };
      const adopt = (network: Socket) => {
        this.#network = network.setNoDelay().on("error", lost).on("end", lost);
        return network;
      };
      const ready = () => {
        this.#connecting = undefined;
        this.#listener?.connected(performance.now() - this.#sentMs);
        resolve();
      };
      if (this.#proxy) {
        connectThroughProxy(this.#proxy, url, insecure, attempt.signal).then((network) => {
          if (this.#attempt !== attempt) return void network.destroy();
          // Node has no `onread` for TLS over another socket. `data` is emitted from the same read, so the stamp holds.
          adopt(network).on("data", (bytes: Buffer) => this.#onRead(bytes.length, bytes));
          ready();
          if (this.#listener) this.#flush();
        }, lost);
        return;
      }
      const options = { ...socketOptions(url), onread: { buffer: READ_BUFFER, callback: this.#onRead } };
      if (url.protocol === "http:") adopt(netConnect(options)).once("connect", ready);
      else adopt(tlsConnect({ ...options, rejectUnauthorized: !insecure })).once("secureConnect", ready);
    });
  }

  #disconnect(): void {
    if (!this.#network) this.#attempt?.abort();
    this.#network?.destroy();
    this.#network = undefined;
    this.#connecting = undefined;
    this.#attempt = undefined;
    this.#isUsed = false;
    this.#resendable = undefined;
  }

  /** This is the only work done for a chunk on the timed path. */
  readonly #onRead = (length: number, read: Uint8Array): boolean => {
    const nowMs = performance.now();
    const { parseQueue, readLag } = this.#context;
    if (!this.#listener) {
      // Unasked, a server only says that it is closing.
      this.#disconnect();
      return false;
    }
    this.#isUsed = true;
    this.#resendable = undefined;
    const start = this.#receivedLength;
    const end = start + length;
    if (end > this.#received.length) {
      const grown = Buffer.allocUnsafeSlow(Math.max(FIRST_CAPACITY, 2 * end));
      this.#received.copy(grown, 0, 0, start);
      this.#received = grown;
    }
    (read as Buffer).copy(this.#received, start, 0, length);
    this.#receivedLength = end;
    this.#stamps[this.#stampsLength++] = end;
    this.#stamps[this.#stampsLength++] = nowMs;
    this.#stamps[this.#stampsLength++] = readLag.at(nowMs);
    parseQueue.bytes += length;
    if (!looksUnfinished(read, length) || this.#listener.isUrgent) parseQueue.soon(this);
    else if (start === 0) parseQueue.later(this);
    return true;
  };
}
