import type { BenchRequest } from "../../workload/types.ts";
import type { Call, Endpoint, HttpCodec, ResponseListener, Server, Transport } from "../protocol.ts";
import { ReadLag } from "../read-lag.ts";
import { Connection, type Post } from "./connection.ts";
import { buildHeaders } from "./headers.ts";
import { ParseQueue } from "./parse-queue.ts";
import type { SocketContext } from "./stamped-socket.ts";

/** A server that is slower than this to accept has the rest counted in its latency. It allows for one lost SYN. */
const UNTIMED_CONNECT_MS = 2000;
/** How long the end of a body may trail the end of its answer. */
const DRAIN_MS = 50;

/** A request's JSON, and how to read its response. */
export interface Encoded {
  /** With its query. Default: that of the server's `url`. */
  path?: string;
  body: Post["body"];
  codec: HttpCodec;
}

type Encode = (request: BenchRequest, listener: ResponseListener) => Encoded | Promise<Encoded>;

/** Whether `promise` settled in time. */
function within(ms: number, promise: Promise<void>): Promise<boolean> {
  return new Promise((resolve) => {
    // A busy thread runs its timers before it reads, so it gets one more turn.
    const timer = setTimeout(() => setImmediate(resolve, false), ms);
    promise.then(() => {
      clearTimeout(timer);
      resolve(true);
    });
  });
}

/** Posts each request to the server as JSON, and reads the reply as events or as one JSON value. */
export class HttpTransport implements Transport {
  readonly #encode: Encode;
  readonly #context: SocketContext;
  readonly #headers: Record<string, string>;
  readonly #keepAlive: boolean;
  /** Whether to connect before the clock starts. */
  readonly #connectsEarly: boolean;
  readonly #idle: Connection[] = [];
  /** Connections whose answer has ended before its body. A client waits for one, rather than open a second. */
  readonly #draining = new Set<Promise<void>>();
  /** How many more bodies have ended in time than not. Below zero, this server holds them open. */
  #drainScore = 0;

  constructor(server: Server, endpoint: Endpoint, encode: Encode) {
    const { insecure, headers, keepAlive } = endpoint;
    this.#encode = encode;
    this.#context = { url: new URL(server.url), insecure, parseQueue: new ParseQueue(), readLag: new ReadLag() };
    this.#headers = buildHeaders(headers, true);
    // llama-server offers keep-alive, but closes after a stream. A request that raced the close would be lost.
    this.#keepAlive = keepAlive && server.software !== "llama.cpp";
    this.#connectsEarly = keepAlive;
  }

  async prepare(request: BenchRequest, listener: ResponseListener): Promise<Call> {
    const { path, body, codec } = await this.#encode(request, listener);
    const [draining] = this.#idle.length === 0 ? this.#draining : [];
    if (draining) {
      this.#draining.delete(draining);
      await draining;
    }
    const connection = this.#idle.pop() ?? new Connection(this.#context);
    const post = { path, headers: this.#headers, body, keepAlive: this.#keepAlive };
    const socket = await connection.stage(post, codec, listener);
    const connecting = this.#connectsEarly && socket.open();
    if (connecting) await within(UNTIMED_CONNECT_MS, connecting);
    return { send: () => socket.send(listener), release: (completed) => this.#release(connection, completed) };
  }

  catchUp(): void {
    this.#context.parseQueue.parseAll();
  }

  async close(): Promise<void> {
    this.#context.readLag.close();
    await Promise.all(this.#draining);
    await Promise.all(this.#idle.splice(0).map((connection) => connection.close()));
  }

  #release(connection: Connection, completed: boolean): void {
    if (!connection.busy) this.#idle.push(connection);
    else if (!completed || !this.#keepAlive || this.#drainScore < 0) void connection.close();
    else {
      const idle = new Promise<void>((resolve) => {
        connection.onIdle = resolve;
      });
      const draining = within(DRAIN_MS, idle).then((inTime) => {
        this.#draining.delete(draining);
        this.#drainScore += inTime ? 1 : -1;
        this.#release(connection, false);
      });
      this.#draining.add(draining);
    }
  }
}
