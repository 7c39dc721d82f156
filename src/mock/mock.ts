import { once } from "node:events";
import { type AddressInfo, createServer, isIPv6, type Socket } from "node:net";
import type { Api } from "../bench/apis.ts";
import { ROUTE_OF } from "../bench/apis.ts";
import { InputError, messageOf } from "../errors.ts";
import { Connection, type HttpRequest } from "./connection.ts";
import { type Counters, type Lateness, MockGenerator } from "./generator.ts";
import { metricsText } from "./metrics.ts";
import { withSharedReadBuffer } from "./reads.ts";
import { ApiError, parseRequest } from "./request.ts";
import { MOCK_DEFAULTS, type MockSettings } from "./settings.ts";
import { TimerQueue } from "./timer-queue.ts";
import { errorResponse, response } from "./wire.ts";

export interface MockOptions extends Partial<MockSettings> {
  /** Called for every request, on any route. */
  onRequest?(request: HttpRequest): void;
}

export interface MockStats extends Counters {
  /** How many connections the mock has accepted in all. */
  connections: number;
  lateness: Lateness;
}

export interface Mock {
  /** Such as `http://127.0.0.1:41234`. */
  url: string;
  stats(): MockStats;
  close(): Promise<void>;
}

/** The system lowers this to its own limit. */
const BACKLOG = 65_535;

const API_AT = new Map(Object.entries(ROUTE_OF).map(([api, route]) => [`POST /v1/${route}`, api as Api]));

/** Returns a function that says whether a request is among the first `perS` of its one-second window. */
function rateLimiter(perS = Number.POSITIVE_INFINITY): (atMs: number) => boolean {
  let [windowEndMs, taken] = [0, 0];
  return (atMs) => {
    if (atMs >= windowEndMs) [windowEndMs, taken] = [atMs + 1000, 0];
    return ++taken <= perS;
  };
}

/** A server of every API that the harness speaks, with known timing, and faults on request. */
export async function startMock({ onRequest, ...options }: MockOptions = {}): Promise<Mock> {
  const settings = { ...MOCK_DEFAULTS, ...options };
  const timers = new TimerQueue();
  const generator = new MockGenerator(settings, timers);
  const sockets = new Set<Socket>();
  const isAllowed = rateLimiter(settings.rateLimit);
  let connections = 0;
  const stats = () => ({ ...generator.counters(), connections, lateness: generator.lateness() });

  function page(route: string): Buffer {
    if (route === "GET /health") return response(200, "{}");
    if (route === "GET /v1/models") {
      const data = settings.models.map((id) => ({ id, object: "model", root: id, owned_by: "llmbench-mock" }));
      return response(200, JSON.stringify({ object: "list", data }));
    }
    if (route === "GET /metrics" && settings.metrics)
      return response(200, metricsText(generator.counters(), settings), {
        "content-type": "text/plain; version=0.0.4",
      });
    if (route !== "GET /stats" && route !== "DELETE /stats") throw new ApiError(404, `The mock has no ${route}.`);
    const body = JSON.stringify(stats());
    if (route === "DELETE /stats") generator.forgetLateness();
    return response(200, body);
  }

  function handle(request: HttpRequest, connection: Connection): void {
    onRequest?.(request);
    const { method, path, headers, body, arrivedMs } = request;
    const route = `${method} ${path.split("?", 1)[0]}`;
    const api = API_AT.get(route);
    const { apiKey } = settings;
    try {
      if (
        apiKey &&
        path.startsWith("/v1/") &&
        headers.authorization !== `Bearer ${apiKey}` &&
        headers["x-api-key"] !== apiKey
      )
        throw new ApiError(401, "The API key is missing or wrong.");
      if (!api) connection.reply(page(route));
      else if (isAllowed(arrivedMs)) generator.submit(parseRequest(body, api, settings), connection, arrivedMs);
      else {
        const refusal = new ApiError(429, `The limit is ${settings.rateLimit} requests a second.`);
        connection.reply(errorResponse(refusal, api, { "retry-after": 1 }));
      }
    } catch (error) {
      connection.reply(errorResponse(error, api));
    }
  }

  const server = createServer({ noDelay: true, pauseOnConnect: true }, (accepted) => {
    const socket = withSharedReadBuffer(accepted);
    connections++;
    sockets.add(socket.on("close", () => sockets.delete(socket)));
    new Connection(socket, timers, handle);
  });
  const { host, port } = settings;
  await once(server.listen({ host, port, backlog: BACKLOG }), "listening").catch((error: unknown) => {
    throw new InputError(`Can't listen on ${host} port ${port}: ${messageOf(error)}. Choose another --host or --port.`);
  });
  return {
    url: `http://${isIPv6(host) ? `[${host}]` : host}:${(server.address() as AddressInfo).port}`,
    stats,
    async close() {
      const closing = [...sockets].map((socket) => new Promise((resolve) => socket.destroy().on("close", resolve)));
      await Promise.all([new Promise((resolve) => server.close(resolve)), ...closing]);
      timers.clear();
    },
  };
}
