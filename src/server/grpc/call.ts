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
import { type RefusalKind, refusalOf } from "../refusal.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";

export interface GrpcProtocol {
  name: string;
  definition: ServiceDefinition;
  /** The calls that need no API key, such as health checks. */
  keyless: readonly string[];
  /** The number of the field that holds a request's text. */
  bulkField: number;
  /** `closing` fires once the service has drained. Streams that are still open must then end. */
  handlers(service: Service, closing: AbortSignal): UntypedServiceImplementation;
}

interface ServerCall {
  metadata: Metadata;
  cancelled: boolean;
  once(event: "cancelled", listener: () => void): unknown;
}

const CODES: Record<RefusalKind, status> = {
  invalid: status.INVALID_ARGUMENT,
  unauthorized: status.UNAUTHENTICATED,
  "not-found": status.NOT_FOUND,
  "too-large": status.RESOURCE_EXHAUSTED,
  overloaded: status.RESOURCE_EXHAUSTED,
  cancelled: status.CANCELLED,
  failed: status.INTERNAL,
  unavailable: status.UNAVAILABLE,
};

/** A status travels in a header. Clients drop those past 8 KB, and a character can take 9 bytes there. */
const LONGEST_DETAILS = 800;

/** Logs and counts the refusal, and gives its status. */
export function refuse(service: Service, caller: Pick<Caller, "protocol" | "id">, error: unknown) {
  const refusal = refusalOf(error);
  service.recordRefusal(caller, refusal);
  // Through a buffer, since half a character cannot be encoded.
  return { code: CODES[refusal.kind], details: Buffer.from(refusal.message.slice(0, LONGEST_DETAILS)).toString() };
}

export const authorizationOf = (metadata: Metadata) => metadata.get("authorization")[0]?.toString();

export function callerOf(call: ServerCall, protocol: string): Caller {
  const gone = new AbortController();
  if (call.cancelled) gone.abort();
  else call.once("cancelled", () => gone.abort());
  return { protocol, id: randomUUID(), authorization: authorizationOf(call.metadata), signal: gone.signal };
}

/** Whatever `answer` throws becomes the call's status. */
export function unary<Request, Response>(
  service: Service,
  protocol: string,
  answer: (request: Request, caller: Caller) => Response | Promise<Response>,
): handleUnaryCall<Request, Response> {
  return async (call, respond) => {
    const caller = callerOf(call, protocol);
    try {
      respond(null, await answer(call.request, caller));
    } catch (error) {
      respond(refuse(service, caller, error));
    }
  };
}

/** Gives a `send` that resolves when the client has room for more, or has gone. Any number of requests may share it. */
export function sender<Message>(call: Writable, gone: AbortSignal): (message: Message) => Promise<void> {
  let room: Promise<void> | undefined;
  const clear = () => {
    room = undefined;
  };
  return async (message) => {
    if (gone.aborted || call.writableEnded || call.write(message)) return;
    room ??= once(call, "drain", { signal: gone }).then(clear, clear);
    await room;
  };
}
