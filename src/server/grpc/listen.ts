import { randomUUID } from "node:crypto";
import { createServer } from "node:net";
import {
  Server,
  ServerCredentials,
  ServerInterceptingCall,
  type ServerInterceptor,
  type ServiceDefinition,
} from "@grpc/grpc-js";
import protobuf from "protobufjs/minimal.js";
import { ApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { Acceptor, bind, hostAndPort, type Listener } from "../listener.ts";
import { miiGrpc } from "../mii/grpc.ts";
import type { Service } from "../service.ts";
import { tritonGrpc } from "../triton/grpc.ts";
import { type GrpcProtocol, readAuthorization, toGrpcStatus } from "./call.ts";

const PROTOCOLS = [tritonGrpc, miiGrpc];

const CALLS = new Map(
  PROTOCOLS.flatMap(({ name, definition, noAuth }) =>
    Object.entries(definition).map(([call, { path }]) => [path, { protocol: name, noAuth: noAuth.includes(call) }]),
  ),
);

/** A tensor, a setting or a number takes at least a byte or two, so this bounds their count. */
const MAX_STRUCTURE_BYTES = 1_000_000;

/**
 * Decoding millions of parts would stall every stream. A message may therefore be large only in its `textFieldNumber`, whose
 * entries are plain bytes.
 */
function findSizeError(message: Buffer, textFieldNumber: number): ApiError | undefined {
  if (message.length <= MAX_STRUCTURE_BYTES) return undefined;
  const reader = protobuf.Reader.create(message);
  let bytes = 0;
  while (reader.pos < reader.len && bytes <= MAX_STRUCTURE_BYTES) {
    const start = reader.pos;
    const tag = reader.uint32();
    reader.skipType(tag & 7);
    bytes += tag >>> 3 === textFieldNumber ? 2 : reader.pos - start;
  }
  if (bytes <= MAX_STRUCTURE_BYTES) return undefined;
  return new ApiError(
    "too-large",
    `Apart from MII's prompts and Triton's raw contents, a message may have ${MAX_STRUCTURE_BYTES} bytes. Split the request.`,
  );
}

/** A message that is malformed or too costly to decode becomes an `ApiError`, which the interceptor sends. */
function withCheckedDecoding({ definition, textFieldNumber }: GrpcProtocol): ServiceDefinition {
  return Object.fromEntries(
    Object.entries(definition).map(([call, method]) => {
      const requestDeserialize = (bytes: Buffer) => {
        try {
          return findSizeError(bytes, textFieldNumber) ?? method.requestDeserialize(bytes);
        } catch {
          // protobufjs's own message is about offsets and wire types, which would not help the client.
          return new ApiError("invalid", `The message is not a request of ${call}. Check the client's .proto file.`);
        }
      };
      return [call, { ...method, requestDeserialize }];
    }),
  );
}

/** Checks the API key before any message is read. */
function createInterceptor(service: Service): ServerInterceptor {
  return ({ path }, call) => {
    const { protocol = "", noAuth = false } = CALLS.get(path) ?? {};
    const end = (error: unknown) => call.sendStatus(toGrpcStatus(service, { protocol, id: randomUUID() }, error));
    return new ServerInterceptingCall(call, {
      start: (listen) =>
        listen({
          onReceiveMetadata(metadata, pass) {
            try {
              if (!noAuth) service.authorize(readAuthorization(metadata));
            } catch (error) {
              return end(error);
            }
            pass(metadata);
          },
          onReceiveMessage: (message, pass) => (message instanceof ApiError ? end(message) : pass(message)),
        }),
    });
  };
}

export async function listenGrpc(service: Service, host: string, port: number): Promise<Listener> {
  const grpc = new Server({
    interceptors: [createInterceptor(service)],
    "grpc.max_receive_message_length": LIMITS.bodyBytes,
    // Keep-alive pings detect clients that vanished without closing their connection.
    "grpc.keepalive_time_ms": LIMITS.clientTimeoutMs,
    "grpc.enable_channelz": 0,
  });
  const closing = new AbortController();
  for (const protocol of PROTOCOLS)
    grpc.addService(withCheckedDecoding(protocol), protocol.handlers(service, closing.signal));

  // grpc-js's own listener has no backlog setting.
  const injector = grpc.createConnectionInjector(ServerCredentials.createInsecure());
  const server = createServer((socket) => injector.injectConnection(socket));
  const acceptor = new Acceptor(server);
  const bound = await bind(server, host, port, "--grpc-port");
  return {
    url: `grpc://${hostAndPort(host, bound.port)}`,
    async close() {
      acceptor.stopListening();
      closing.abort();
      grpc.tryShutdown(() => {});
      await acceptor.allClosed();
    },
    connections: acceptor,
  };
}
