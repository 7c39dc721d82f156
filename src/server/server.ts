import type { Engine } from "../engine/engine.ts";
import { onAbort } from "../engine/on-abort.ts";
import { messageOf } from "../errors.ts";
import { ApiError } from "./api-error.ts";
import { buildApp } from "./http/app.ts";
import { BodyBudget, chooseBodyBudget } from "./http/body-budget.ts";
import { listenHttp } from "./http/listen.ts";
import type { HttpProtocol } from "./http/protocol.ts";
import type { Listener } from "./listener.ts";
import { mii } from "./mii/routes.ts";
import { openAi } from "./openai/routes.ts";
import { Service, type ServiceOptions } from "./service.ts";
import { triton } from "./triton/routes.ts";

export interface ServerOptions extends ServiceOptions {
  host: string;
  /** 0 picks any free port. */
  port: number;
  /** Default: no gRPC. */
  grpcPort?: number | undefined;
  /** The origins that CORS allows. Default: localhost. */
  allowOrigins?: readonly string[] | undefined;
  /** What the bodies of open HTTP requests may take together, and also their downloads. Default: a share of the free memory. */
  bodyBudgetBytes?: number;
}

export interface Server {
  /** The HTTP URL comes first. */
  urls: string[];
  /** Resolves once all listeners have closed, with the cause if the engine failed. It does not close the engine. */
  stopped: Promise<string | undefined>;
  /** Refuses new requests, lets the open ones finish, and stops. */
  drain(): void;
  /** Ends the open requests with an error, and stops. */
  abort(): void;
}

const HTTP_PROTOCOLS: HttpProtocol[] = [triton, mii, openAi];

/** In a drain, a client is dropped once it has read nothing for this long. */
const STALL_MS = 10_000;
/** After an abort, clients get this long to read their errors. */
const ABORT_GRACE_MS = 2000;

async function listenAll(service: Service, bodies: BodyBudget, options: ServerOptions): Promise<Listener[]> {
  const { host, port, grpcPort, allowOrigins } = options;
  const listeners: Listener[] = [];
  try {
    listeners.push(await listenHttp(buildApp(service, HTTP_PROTOCOLS, allowOrigins, bodies), host, port));
    if (grpcPort !== undefined) {
      const { listenGrpc } = await import("./grpc/listen.ts");
      listeners.push(await listenGrpc(service, host, grpcPort));
    }
    return listeners;
  } catch (error) {
    await Promise.all(listeners.map((listener) => listener.close(AbortSignal.abort())));
    throw error;
  }
}

export async function startServer(engine: Engine, options: ServerOptions): Promise<Server> {
  const { log, bodyBudgetBytes = chooseBodyBudget() } = options;
  const service = new Service(engine, options, bodyBudgetBytes);
  const listeners = await listenAll(service, new BodyBudget(bodyBudgetBytes), options);
  function dropStalledClients(): void {
    const count = listeners.reduce((sum, { connections }) => sum + connections.destroyStalled(), 0);
    if (count > 0) log("warning", "dropped", { connections: count });
  }

  let failure: string | undefined;
  const aborting = new AbortController();
  let drain = () => {};
  const stopped = new Promise<void>((resolve) => {
    drain = resolve;
  }).then(async () => {
    log("info", "draining", { openRequests: service.openRequests });
    await service.drain();
    dropStalledClients();
    const stallTimer = setInterval(dropStalledClients, STALL_MS);
    await Promise.all(listeners.map((listener) => listener.close(aborting.signal)));
    clearInterval(stallTimer);
    unwatch();
    log("info", "stopped");
    return failure;
  });
  const abort = (apiError: ApiError) => {
    aborting.abort();
    drain();
    service.endOpenRequests(apiError);
    setTimeout(() => {
      for (const { connections } of listeners) connections.destroyAll();
    }, ABORT_GRACE_MS).unref();
  };
  const halted = AbortSignal.any([engine.halted, engine.tokenizer?.ended ?? []].flat());
  const unwatch = onAbort(halted, () => {
    const error = messageOf(halted.reason);
    failure = error;
    log("error", "engine-failed", { error });
    // Wait until the engine has delivered its last tokens.
    queueMicrotask(() => abort(new ApiError("failed", error)));
  });

  const urls = listeners.map(({ url }) => url);
  log("info", "listening", { urls, model: service.modelName, samplingDefaults: service.samplingDefaults });
  return {
    urls,
    stopped,
    drain,
    abort: () => abort(new ApiError("unavailable", "The server was stopped before this request finished.")),
  };
}
