import type { ServerResponse } from "node:http";
import type { Socket } from "node:net";
import type { FastifyInstance, FastifyRequest } from "fastify";
import { onAbort } from "../../engine/on-abort.ts";
import { type ApiError, clientDisconnected } from "../api-error.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";

declare module "fastify" {
  interface FastifyContextConfig {
    noAuth?: boolean;
  }
}

/** The options of a route that needs no API key, such as a health check. Every other route needs one. */
export const NO_AUTH = { config: { noAuth: true } };

/** The routes of one API. Bodies arrive parsed as JSON, and whatever a route throws is formatted by `errorBody`. */
export interface HttpProtocol {
  name: string;
  /** The paths, including unknown ones, whose errors use this protocol's format. */
  paths: RegExp;
  /** The hint in the error for an unknown path. */
  notFoundHint: string;
  errorBody(apiError: ApiError): unknown;
  addRoutes(app: FastifyInstance, service: Service): void;
}

const closings = new WeakMap<Socket, AbortSignal>();

/**
 * Fires when the socket closes. All requests of a connection share it, because Node reports no close to pipelined
 * requests.
 */
export function closeSignal(socket: Socket): AbortSignal {
  let signal = closings.get(socket);
  if (!signal) {
    const controller = new AbortController();
    if (socket.destroyed) controller.abort(clientDisconnected());
    else socket.once("close", () => controller.abort(clientDisconnected()));
    signal = controller.signal;
    closings.set(socket, signal);
  }
  return signal;
}

/** Calls `callback` once, when the response has been sent or its connection has closed. */
export function onResponseEnd(response: ServerResponse, callback: () => void): void {
  const closed = closeSignal(response.req.socket);
  if (closed.aborted) {
    callback();
    return;
  }
  const end = () => {
    unwatch();
    response.off("close", end);
    callback();
  };
  const unwatch = onAbort(closed, end);
  response.on("close", end);
}

export function identifyCaller(request: FastifyRequest, protocol: string): Caller {
  const { id, headers, socket } = request;
  return { protocol, id, authorization: headers.authorization, signal: closeSignal(socket) };
}
