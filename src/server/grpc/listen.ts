import { randomUUID } from "node:crypto";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { Server, ServerCredentials, ServerInterceptingCall, type ServerInterceptor } from "@grpc/grpc-js";
import { LIMITS } from "../limits.ts";
import { cannotListen, hostAndPort, type Listener } from "../listener.ts";
import { miiGrpc } from "../mii/grpc.ts";
import type { Service } from "../service.ts";
import { tritonGrpc } from "../triton/grpc.ts";
import { authorizationOf, refuse } from "./call.ts";

const PROTOCOLS = [tritonGrpc, miiGrpc];

/** Checks the key before any message is read. */
function keyGuard(service: Service): ServerInterceptor {
  const guarded = new Map(
    PROTOCOLS.flatMap(({ name, definition, keyless }) =>
      Object.entries(definition).flatMap(([call, { path }]) => (keyless.includes(call) ? [] : [[path, name] as const])),
    ),
  );
  return ({ path }, call) =>
    new ServerInterceptingCall(call, {
      start: (listen) =>
        listen({
          onReceiveMetadata(metadata, pass) {
            const protocol = guarded.get(path);
            try {
              if (protocol) service.authorize(authorizationOf(metadata));
            } catch (error) {
              return call.sendStatus(refuse(service, { protocol: protocol as string, id: randomUUID() }, error));
            }
            pass(metadata);
          },
        }),
    });
}

export async function listenGrpc(service: Service, host: string, port: number): Promise<Listener> {
  const grpc = new Server({
    interceptors: [keyGuard(service)],
    "grpc.max_receive_message_length": LIMITS.bodyBytes,
    // Finds the clients that vanished without a word.
    "grpc.keepalive_time_ms": LIMITS.clientPatienceMs,
    "grpc.enable_channelz": 0,
  });
  const closing = new AbortController();
  for (const protocol of PROTOCOLS) grpc.addService(protocol.definition, protocol.handlers(service, closing.signal));

  // The library's own listener has no setting for its backlog.
  const injector = grpc.createConnectionInjector(ServerCredentials.createInsecure());
  const sockets = new Set<Socket>();
  const server = createServer((socket) => {
    sockets.add(socket.once("close", () => sockets.delete(socket)));
    injector.injectConnection(socket);
  });
  await new Promise<void>((resolve, reject) => {
    server.on("error", (error) => reject(cannotListen(error, host, port, "--grpc-port")));
    server.listen({ host, port, backlog: LIMITS.backlog }, resolve);
  });
  return {
    url: `grpc://${hostAndPort(host, (server.address() as AddressInfo).port)}`,
    async close() {
      closing.abort();
      grpc.tryShutdown(() => {});
      await new Promise((resolve) => server.close(resolve));
    },
    destroy() {
      for (const socket of sockets) socket.destroy();
    },
  };
}
