import { randomUUID } from "node:crypto";
import cors from "@fastify/cors";
import { type FastifyError, type FastifyInstance, type FastifyReply, fastify } from "fastify";
import { messageOf } from "../../errors.ts";
import { VERSION } from "../../version.ts";
import { ApiError, clientDisconnected, HTTP_STATUS, toApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import type { Service } from "../service.ts";
import { bodyTooLarge, parseJsonBody } from "./body.ts";
import type { BodyBudget } from "./body-budget.ts";
import { type HttpProtocol, NO_AUTH } from "./protocol.ts";

const LOCAL_PAGE = /^https?:\/\/(localhost|127\.0\.0\.1|\[::1\])(:\d+)?$/;
const PLAIN_REQUEST_ID = /^[!-~]{1,128}$/;

function fromHttpError(error: unknown): ApiError {
  if (error instanceof ApiError) return error;
  const { code, statusCode = 500 } = error as FastifyError;
  if (code === "FST_ERR_CTP_BODY_TOO_LARGE") return bodyTooLarge();
  if (code === "ECONNRESET") return clientDisconnected();
  return statusCode < 500 ? new ApiError("invalid", messageOf(error)) : toApiError(error);
}

/** Routes for health probes, routers and dashboards. They are polled, so their requests are not logged. */
function addMonitoringRoutes(app: FastifyInstance, service: Service): void {
  app.get("/health", NO_AUTH, (_, reply) => {
    const reason = service.notReadyReason;
    reply.code(reason ? 503 : 200).send(reason ? { status: "unavailable", reason } : { status: "ok" });
  });
  app.get("/metrics", NO_AUTH, (_, reply) => {
    const { registry } = service.metrics;
    reply.type(registry.contentType);
    return registry.metrics();
  });
  app.get("/version", NO_AUTH, async () => ({ version: VERSION }));
}

/** A path belongs to the first of `protocols` that matches it, or else to the last. */
export function buildApp(
  service: Service,
  protocols: readonly HttpProtocol[],
  allowOrigins: readonly string[] | undefined,
  bodies: BodyBudget,
): FastifyInstance {
  const protocolAt = (url: string) =>
    protocols.find(({ paths }) => paths.test(url)) ?? (protocols.at(-1) as HttpProtocol);

  function sendError(reply: FastifyReply, error: unknown): void {
    const { id, url } = reply.request;
    const protocol = protocolAt(url);
    const apiError = fromHttpError(error);
    const isProbe = apiError.kind === "unavailable" && reply.request.routeOptions.config.noAuth;
    if (!isProbe) service.recordError({ protocol: protocol.name, id }, apiError);
    if (apiError.kind === "overloaded" || apiError.kind === "unavailable") reply.header("retry-after", 1);
    // A load balancer can then send the client's next connection to another replica.
    if (apiError.kind === "unavailable") reply.header("connection", "close");
    if (apiError.kind === "unauthorized") reply.header("www-authenticate", "Bearer");
    reply.code(HTTP_STATUS[apiError.kind]).send(protocol.errorBody(apiError));
  }

  const app = fastify({
    bodyLimit: LIMITS.bodyBytes,
    requestTimeout: LIMITS.clientTimeoutMs,
    // The service rejects requests during shutdown itself, in their protocol's error format.
    return503OnClosing: false,
    forceCloseConnections: false,
    routerOptions: { ignoreTrailingSlash: true, ignoreDuplicateSlashes: true, maxParamLength: 1024 },
    genReqId({ headers }) {
      const given = headers["x-request-id"];
      return typeof given === "string" && PLAIN_REQUEST_ID.test(given) ? given : randomUUID();
    },
    frameworkErrors: (error, _, reply) => sendError(reply, error),
  });
  app.register(cors, {
    origin: allowOrigins?.includes("*") ? "*" : [...(allowOrigins ?? [LOCAL_PAGE])],
    exposedHeaders: ["x-request-id", "retry-after"],
    strictPreflight: false,
  });

  app.addContentTypeParser("*", { parseAs: "buffer" }, (_: unknown, bytes: Buffer) => parseJsonBody(bytes));
  app.setErrorHandler((error, _, reply) => sendError(reply, error));
  app.setNotFoundHandler(({ method, url }) => {
    throw new ApiError(
      "not-found",
      `There is no route ${method} ${url.split("?")[0]}. ${protocolAt(url).notFoundHint}`,
    );
  });

  // This hook runs after CORS, so a preflight needs no key, and before the body is read.
  app.addHook("preParsing", (request, reply, _, done) => {
    reply.header("x-request-id", request.id);
    // Treat every body as JSON, because curl -d labels it as a form.
    delete request.headers["content-type"];
    if (!request.routeOptions.config.noAuth) service.authorize(request.headers.authorization);
    done(null, bodies.read(reply.raw));
  });
  app.addHook("onSend", (_, reply, payload, done) => {
    reply.raw.setTimeout(LIMITS.clientTimeoutMs);
    done(null, payload);
  });
  app.register(async (scope) => addMonitoringRoutes(scope, service));
  for (const protocol of protocols) app.register(async (scope) => protocol.addRoutes(scope, service));
  return app;
}
