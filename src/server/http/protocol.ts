import type { Socket } from "node:net";
import type { FastifyInstance, FastifyRequest } from "fastify";
import type { ApiError } from "../api-error.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";

declare module "fastify" {
  interface FastifyContextConfig {
    noAuth?: boolean;
  }
}

/** The options of a route that needs no API key, such as a health check. Every other route needs one. */
export const NO_AUTH = { config: { noAuth: true } };

/** A family of routes. Bodies arrive parsed as JSON, and whatever a route throws is sent as `errorBody`. */
export interface HttpProtocol {
  name: string;
  /** The paths, known or not, that are refused in this protocol's shape. */
  paths: RegExp;
  /** Tells a client that asked for an unknown one where to go. */
  directions: string;
  errorBody(apiError: ApiError): unknown;
  addRoutes(app: FastifyInstance, service: Service): void;
}

const closings = new WeakMap<Socket, AbortSignal>();

/** One signal serves all the requests of a connection, pipelined ones too, to which Node reports no close. */
export function closeSignal(socket: Socket): AbortSignal {
  let signal = closings.get(socket);
  if (!signal) {
    const controller = new AbortController();
    if (socket.destroyed) controller.abort();
    else socket.once("close", () => controller.abort());
    signal = controller.signal;
    closings.set(socket, signal);
  }
  return signal;
}

export function identifyCaller(request: FastifyRequest, protocol: string): Caller {
  const { id, headers, socket } = request;
  return { protocol, id, authorization: headers.authorization, signal: closeSignal(socket) };
}
