import { randomUUID } from "node:crypto";
import { createServer, type Socket } from "node:net";
import {
  Server,
  ServerCredentials,
  ServerInterceptingCall,
  type ServerInterceptor,
  type ServiceDefinition,
} from "@grpc/grpc-js";
import { LIMITS } from "../limits.ts";
import { hostAndPort, type Listener, listen } from "../listener.ts";
import { miiGrpc } from "../mii/grpc.ts";
import { Refusal } from "../refusal.ts";
import type { Service } from "../service.ts";
import { tritonGrpc } from "../triton/grpc.ts";
import { authorizationOf, type GrpcProtocol, refuse } from "./call.ts";
import { tooIntricate } from "./structure.ts";

const PROTOCOLS = [tritonGrpc, miiGrpc];

const CALLS = new Map(
  PROTOCOLS.flatMap(({ name, definition, keyless }) =>
    Object.entries(definition).map(([call, { path }]) => [path, { protocol: name, keyless: keyless.includes(call) }]),
  ),
);

/** A message that is malformed, or would cost too much to decode, becomes a `Refusal` for `guard` to send. */
function decodingWithin({ definition, bulkField }: GrpcProtocol): ServiceDefinition {
  return Object.fromEntries(
    Object.entries(definition).map(([call, method]) => {
      const requestDeserialize = (bytes: Buffer) => {
        try {
          return tooIntricate(bytes, bulkField) ?? method.requestDeserialize(bytes);
        } catch {
          // The library's words are of offsets and wire types.
          return new Refusal("invalid", `The message is not a request of ${call}. Check the client's .proto file.`);
        }
      };
      return [call, { ...method, requestDeserialize }];
    }),
  );
}

/** Checks the key before any message is read. */
function guard(service: Service): ServerInterceptor {
  return ({ path }, call) => {
    const { protocol = "", keyless = false } = CALLS.get(path) ?? {};
    const end = (error: unknown) => call.sendStatus(refuse(service, { protocol, id: randomUUID() }, error));
    return new ServerInterceptingCall(call, {
      start: (listen) =>
        listen({
          onReceiveMetadata(metadata, pass) {
            try {
              if (!keyless) service.authorize(authorizationOf(metadata));
            } catch (error) {
              return end(error);
            }
            pass(metadata);
          },
          onReceiveMessage: (message, pass) => (message instanceof Refusal ? end(message) : pass(message)),
        }),
    });
  };
}

export async function listenGrpc(service: Service, host: string, port: number): Promise<Listener> {
  const grpc = new Server({
    interceptors: [guard(service)],
    "grpc.max_receive_message_length": LIMITS.bodyBytes,
    // Finds the clients that vanished without a word.
    "grpc.keepalive_time_ms": LIMITS.clientPatienceMs,
    "grpc.enable_channelz": 0,
  });
  const closing = new AbortController();
  for (const protocol of PROTOCOLS)
    grpc.addService(decodingWithin(protocol), protocol.handlers(service, closing.signal));

  // The library's own listener has no setting for its backlog.
  const injector = grpc.createConnectionInjector(ServerCredentials.createInsecure());
  const sockets = new Set<Socket>();
  const server = createServer((socket) => {
    sockets.add(socket.once("close", () => sockets.delete(socket)));
    injector.injectConnection(socket);
  });
  const bound = await listen(server, host, port, "--grpc-port");
  return {
    url: `grpc://${hostAndPort(host, bound.port)}`,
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
