import { setTimeout as sleep } from "node:timers/promises";
import type { FastifyInstance } from "fastify";
import { clientDisconnected } from "../api-error.ts";
import { Acceptor, bind, hostAndPort, type Listener } from "../listener.ts";
import { onResponseEnd } from "./protocol.ts";

/** The port closes once no client has connected for this long, or after `MAX_HOLD_MS` at the latest. */
const QUIET_PORT_MS = 100;
const MAX_HOLD_MS = 1000;
/** A keep-alive client often sends its next request right after a response. It gets this long to do so. */
const LINGER_MS = 1000;
const POLL_MS = 10;

async function waitUntil(condition: () => boolean): Promise<void> {
  while (!condition()) await sleep(POLL_MS);
}

const since = (timeMs: number) => performance.now() - timeMs;

/** Starting a request takes a fraction of a millisecond, so a thousand at once would pause every stream. */
const REQUESTS_PER_TURN = 32;

/** Starts requests in order of arrival, a few in each turn of the event loop. */
class RequestGate {
  readonly #waiting: (() => void)[] = [];
  #scheduled = false;
  #paused = false;

  enter(start: () => void): void {
    this.#waiting.push(start);
    this.#schedule();
  }

  pause(): void {
    this.#paused = true;
  }

  resume(): void {
    this.#paused = false;
    this.#schedule();
  }

  #schedule(): void {
    if (this.#scheduled || this.#waiting.length === 0) return;
    this.#scheduled = true;
    setImmediate(() => {
      this.#scheduled = false;
      if (this.#paused) return;
      for (const start of this.#waiting.splice(0, REQUESTS_PER_TURN)) start();
      this.#schedule();
    });
  }
}

export async function listenHttp(app: FastifyInstance, host: string, port: number): Promise<Listener> {
  const { server } = app;
  const acceptor = new Acceptor(server);
  const unsent = new Set<unknown>();
  let lastSentMs = Number.NEGATIVE_INFINITY;
  server.prependListener("request", (_, response) => {
    if (!server.listening) response.setHeader("connection", "close");
    unsent.add(response);
    onResponseEnd(response, () => {
      unsent.delete(response);
      lastSentMs = performance.now();
    });
  });
  const gate = new RequestGate();
  app.addHook("onRequest", ({ routeOptions, socket }, _, done) => {
    // Probes skip the line, so that a burst of requests does not fail a health check.
    if (routeOptions.config.noAuth) done();
    else gate.enter(() => done(socket.destroyed ? clientDisconnected() : undefined));
  });

  /**
   * The kernel resets a connection that arrives just as the port closes. Clients that retry at once would make that
   * likely, so their requests are held until the port has closed. Their next connection is then refused cleanly.
   */
  async function stopListening(aborting: AbortSignal): Promise<void> {
    const beganMs = performance.now();
    gate.pause();
    await waitUntil(
      () => aborting.aborted || since(acceptor.lastAcceptMs) > QUIET_PORT_MS || since(beganMs) > MAX_HOLD_MS,
    );
    acceptor.stopListening();
    gate.resume();
  }

  await app.ready();
  // If a host name has two addresses, Fastify's listen starts a second server, which this code could not drain.
  const bound = await bind(server, host, port, "--port");
  return {
    url: `http://${hostAndPort(host, bound.port)}`,
    async close(aborting) {
      await stopListening(aborting);
      // Read the requests that have already arrived.
      await sleep(POLL_MS);
      const idle = () => since(Math.max(lastSentMs, acceptor.lastAcceptMs)) > LINGER_MS;
      await waitUntil(() => unsent.size === 0 && (aborting.aborted || acceptor.sockets.size === 0 || idle()));
      acceptor.destroyAll();
      // This also stops the server's timers.
      server.close();
    },
    connections: acceptor,
  };
}
