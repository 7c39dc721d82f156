import type { FastifyInstance } from "fastify";
import { onAbort } from "../../engine/on-abort.ts";
import { hostAndPort, type Listener, listen } from "../listener.ts";
import { closeSignal } from "./protocol.ts";

export async function listenHttp(app: FastifyInstance, host: string, port: number): Promise<Listener> {
  const { server } = app;
  const unsent = new Set<unknown>();
  let onAllSent = () => {};
  server.on("request", ({ socket }, response) => {
    const settle = () => {
      unsent.delete(response);
      if (unsent.size === 0) onAllSent();
    };
    unsent.add(response);
    const unwatch = onAbort(closeSignal(socket), settle);
    response.once("close", () => {
      unwatch();
      settle();
    });
  });

  await app.ready();
  // If a host name has two addresses, Fastify's listen starts a second server, which this code could not drain.
  const bound = await listen(server, host, port, "--port");
  return {
    url: `http://${hostAndPort(host, bound.port)}`,
    async close() {
      // Node's close would cut off a response that has ended but is still being sent.
      await new Promise<void>((resolve) => {
        onAllSent = resolve;
        if (unsent.size === 0) resolve();
      });
      const closed = new Promise((resolve) => server.close(resolve));
      server.closeAllConnections();
      await closed;
    },
    destroy: () => server.closeAllConnections(),
  };
}
