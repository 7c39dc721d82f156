import { randomUUID } from "node:crypto";
import { once } from "node:events";
import type { Writable } from "node:stream";
import {
  type handleUnaryCall,
  type Metadata,
  type ServiceDefinition,
  status,
  type UntypedServiceImplementation,
} from "@grpc/grpc-js";
import { type ApiErrorKind, clientDisconnected, toApiError } from "../api-error.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";

export interface GrpcProtocol {
  name: string;
  definition: ServiceDefinition;
  /** The calls that need no API key, such as health checks. */
  noAuth: readonly string[];
  /** The protobuf field number that holds a request's text. */
  textFieldNumber: number;
  /** `closing` fires once the service has drained. The handlers must then end any streams that are still open. */
  handlers(service: Service, closing: AbortSignal): UntypedServiceImplementation;
}

interface ServerCall {
  metadata: Metadata;
  cancelled: boolean;
  once(event: "cancelled", listener: () => void): unknown;
}

const CODES: Record<ApiErrorKind, status> = {
  invalid: status.INVALID_ARGUMENT,
  unauthorized: status.UNAUTHENTICATED,
  "not-found": status.NOT_FOUND,
  "too-large": status.RESOURCE_EXHAUSTED,
  overloaded: status.RESOURCE_EXHAUSTED,
  cancelled: status.CANCELLED,
  failed: status.INTERNAL,
  unavailable: status.UNAVAILABLE,
};

/** A gRPC status is sent in a header. Clients drop headers above 8 KB, and an encoded character can take 9 bytes. */
const MAX_DETAILS_LENGTH = 800;

/** Logs and counts the error, and gives its gRPC status. */
export function toGrpcStatus(service: Service, caller: Pick<Caller, "protocol" | "id">, error: unknown) {
  const apiError = toApiError(error);
  service.recordError(caller, apiError);
  // The cut may split a surrogate pair, which gRPC cannot encode. The round trip through a buffer replaces it.
  return { code: CODES[apiError.kind], details: Buffer.from(apiError.message.slice(0, MAX_DETAILS_LENGTH)).toString() };
}

export const readAuthorization = (metadata: Metadata) => metadata.get("authorization")[0]?.toString();

export function identifyCaller(call: ServerCall, protocol: string): Caller {
  const disconnected = new AbortController();
  if (call.cancelled) disconnected.abort(clientDisconnected());
  else call.once("cancelled", () => disconnected.abort(clientDisconnected()));
  return { protocol, id: randomUUID(), authorization: readAuthorization(call.metadata), signal: disconnected.signal };
}

/** Whatever `handler` throws becomes the call's status. */
export function unary<Request, Response>(
  service: Service,
  protocol: string,
  handler: (request: Request, caller: Caller) => Response | Promise<Response>,
): handleUnaryCall<Request, Response> {
  return async (call, respond) => {
    const caller = identifyCaller(call, protocol);
    try {
      respond(null, await handler(call.request, caller));
    } catch (error) {
      respond(toGrpcStatus(service, caller, error));
    }
  };
}

/**
 * Creates a `send` that resolves once the client has room for more, or has disconnected. Concurrent requests may share
 * it.
 */
export function createSender<Message>(call: Writable, disconnected: AbortSignal): (message: Message) => Promise<void> {
  let drained: Promise<void> | undefined;
  const clear = () => {
    drained = undefined;
  };
  return async (message) => {
    if (disconnected.aborted || call.writableEnded || call.write(message)) return;
    drained ??= once(call, "drain", { signal: disconnected }).then(clear, clear);
    await drained;
  };
}
