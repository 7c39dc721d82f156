import { messageOf } from "../../errors.ts";
import { TO_SHARED_MS } from "../shared-clock.ts";
import type { BenchRequest } from "../workload/types.ts";
import { Exchange, type ExchangeContext } from "./exchange.ts";
import type { Call, Endpoint, Generation, Server, Transport } from "./protocol.ts";
import { protocolNamed } from "./protocols.ts";
import { ReadLag } from "./read-lag.ts";
import { Suspensions } from "./suspensions.ts";
import type { Reply, Target } from "./target.ts";

/** All that a thread needs to talk to a server, as plain data. */
export interface Remote {
  server: Server;
  endpoint: Endpoint;
  generation: Generation;
  timeoutMs: number;
}

export interface RemoteOptions extends Pick<ExchangeContext, "keepText" | "inputSource"> {
  /** Holds one number: when any thread last received a chunk, on the shared clock. */
  progress?: Float64Array;
  /** Requests past this fail, so that files are left for saving the results. */
  mostOpen?: number | undefined;
}

const LONGEST_CHECK_MS = 250;

/** A server as a target. Whatever its transport does, each request gets one reply, and gets it in bounded time. */
export class RemoteTarget implements Target {
  /** How many chunks have arrived so far. */
  chunks = 0;
  /** Requests sent and not ended. */
  inFlight = 0;
  readonly #transport: Transport;
  readonly #timeoutMs: number;
  readonly #mostOpen: number;
  readonly #progress: Float64Array;
  readonly #context: ExchangeContext;
  readonly #open = new Set<Exchange>();
  readonly #timeoutTimer: NodeJS.Timeout;
  readonly #suspensions: Suspensions;
  #readLag: ReadLag | undefined;
  #lastChunkMs = Number.NEGATIVE_INFINITY;

  static async open({ server, endpoint, generation, timeoutMs }: Remote, options: RemoteOptions) {
    const protocol = await protocolNamed(server.protocol);
    return new RemoteTarget(await protocol.open(server, endpoint, generation), timeoutMs, {
      ...options,
      streamed: generation.stream,
    });
  }

  constructor(transport: Transport, timeoutMs: number, given: RemoteOptions & { streamed: boolean }) {
    const { progress = new Float64Array(1), mostOpen = Number.POSITIVE_INFINITY, ...options } = given;
    this.#mostOpen = mostOpen;
    this.#transport = transport;
    this.#timeoutMs = timeoutMs;
    this.#progress = progress;
    const checkMs = Math.min(LONGEST_CHECK_MS, timeoutMs / 10);
    this.#suspensions = new Suspensions(checkMs);
    this.#context = {
      ...options,
      suspendedMs: (sinceMs) => this.#suspensions.totalSince(sinceMs),
      readLag: () => (this.#readLag ??= new ReadLag()),
      onChunk: (atMs) => {
        this.chunks++;
        if (atMs > this.#lastChunkMs) this.#lastChunkMs = atMs;
      },
    };
    // Timers run before the loop reads, so a thread that was itself held up would blame the server.
    this.#timeoutTimer = setInterval(() => setImmediate(this.#checkTimeouts), checkMs);
  }

  /** Forgets the warm-up and the setup, just before the clock starts. */
  reset(): void {
    this.chunks = 0;
    this.#suspensions.reset();
  }

  async prepare(request: BenchRequest, signal: AbortSignal): Promise<() => Promise<Reply>> {
    signal.addEventListener("abort", this.#interrupt);
    const exchange = new Exchange(request, this.#context);
    let sent = false;
    this.#open.add(exchange);
    const call = this.#call(request, exchange);
    // A transport that is still connecting must not hold up Ctrl-C.
    const ready = await Promise.race([call, exchange.reply.then(() => undefined)]);
    const reply = exchange.reply.then(async (reply) => {
      this.#open.delete(exchange);
      if (sent) this.inFlight--;
      if (ready) ready.release(reply.outcome === "completed");
      else void call.then((late) => late?.release(false));
      return reply;
    });
    return () => {
      if (exchange.over)
        return reply.then((early) => ({ ...early, sentMs: performance.now(), endMs: performance.now() }));
      sent = true;
      this.inFlight++;
      exchange.start();
      ready?.send();
      return reply;
    };
  }

  async close(): Promise<void> {
    clearInterval(this.#timeoutTimer);
    this.#readLag?.close();
    await this.#transport.close();
  }

  async #call(request: BenchRequest, exchange: Exchange): Promise<Call | undefined> {
    try {
      if (this.#open.size <= this.#mostOpen) return await this.#transport.prepare(request, exchange);
      exchange.fail("fd-limit", "The open-file limit leaves no room for another connection.");
    } catch (error) {
      exchange.fail("connect", messageOf(error));
    }
    return undefined;
  }

  readonly #interrupt = (): void => {
    this.#transport.catchUp?.();
    for (const exchange of this.#open) exchange.interrupt();
  };

  #overdue(): Exchange[] {
    const nowMs = performance.now();
    const progressMs = Math.max((this.#progress[0] as number) - TO_SHARED_MS, this.#lastChunkMs);
    this.#progress[0] = progressMs + TO_SHARED_MS;
    return [...this.#open].filter((exchange) => exchange.isOverdue(nowMs, this.#timeoutMs, progressMs));
  }

  readonly #checkTimeouts = (): void => {
    this.#suspensions.tick();
    if (this.#overdue().length === 0) return;
    this.#transport.catchUp?.();
    for (const exchange of this.#overdue()) exchange.timeOut(this.#timeoutMs);
  };
}
