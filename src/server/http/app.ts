import { randomUUID } from "node:crypto";
import cors from "@fastify/cors";
import { type FastifyError, type FastifyInstance, type FastifyReply, type FastifyRequest, fastify } from "fastify";
import { messageOf } from "../../errors.ts";
import { LIMITS } from "../limits.ts";
import { clientLeft, HTTP_STATUS, Refusal, refusalOf } from "../refusal.ts";
import type { Service } from "../service.ts";
import { bodyTooLarge, inflated, parseJsonBody } from "./body.ts";
import { addOperationRoutes } from "./operation.ts";
import type { HttpProtocol } from "./protocol.ts";

const LOCAL_PAGE = /^https?:\/\/(localhost|127\.0\.0\.1|\[::1\])(:\d+)?$/;
const PLAIN_REQUEST_ID = /^[!-~]{1,128}$/;

function refusalOfHttp(error: unknown): Refusal {
  const { code, statusCode = 500 } = error as FastifyError;
  if (code === "FST_ERR_CTP_BODY_TOO_LARGE") return bodyTooLarge();
  if (code === "ECONNRESET") return clientLeft();
  return statusCode < 500 ? new Refusal("invalid", messageOf(error)) : refusalOf(error);
}

/** `protocols` are in the order in which their paths are tried, and the last takes every other path. */
export function buildApp(
  service: Service,
  protocols: readonly HttpProtocol[],
  allowOrigins: readonly string[] | undefined,
): FastifyInstance {
  const protocolAt = (url: string) =>
    protocols.find(({ paths }) => paths.test(url)) ?? (protocols.at(-1) as HttpProtocol);

  function refuse(reply: FastifyReply, error: unknown): void {
    const { id, url } = reply.request;
    const protocol = protocolAt(url);
    const refusal = refusalOfHttp(error);
    const isProbe = refusal.kind === "unavailable" && reply.request.routeOptions.config.keyless;
    if (!isProbe) service.recordRefusal({ protocol: protocol.name, id }, refusal);
    if (refusal.kind === "overloaded" || refusal.kind === "unavailable") reply.header("retry-after", 1);
    if (refusal.kind === "unauthorized") reply.header("www-authenticate", "Bearer");
    reply.code(HTTP_STATUS[refusal.kind]).send(protocol.errorBody(refusal));
  }

  const app = fastify({
    bodyLimit: LIMITS.bodyBytes,
    requestTimeout: LIMITS.clientPatienceMs,
    // The service refuses latecomers itself, in their protocol's shape.
    return503OnClosing: false,
    forceCloseConnections: false,
    routerOptions: { ignoreTrailingSlash: true, ignoreDuplicateSlashes: true, maxParamLength: 1024 },
    genReqId({ headers }) {
      const given = headers["x-request-id"];
      return typeof given === "string" && PLAIN_REQUEST_ID.test(given) ? given : randomUUID();
    },
    frameworkErrors: (error, _, reply) => refuse(reply, error),
  });
  app.register(cors, {
    origin: allowOrigins?.includes("*") ? "*" : [...(allowOrigins ?? [LOCAL_PAGE])],
    exposedHeaders: ["x-request-id", "retry-after"],
    strictPreflight: false,
  });

  app.addContentTypeParser("*", { parseAs: "buffer" }, async ({ headers }: FastifyRequest, sent: Buffer) =>
    parseJsonBody(await inflated(headers, sent)),
  );
  app.setErrorHandler((error, _, reply) => refuse(reply, error));
  app.setNotFoundHandler(({ method, url }) => {
    throw new Refusal("not-found", `There is no route ${method} ${url.split("?")[0]}. ${protocolAt(url).directions}`);
  });

  // After CORS, so that a preflight needs no key, and before the body is read.
  app.addHook("preParsing", (request, reply, payload, done) => {
    reply.header("x-request-id", request.id);
    // A body is JSON whatever its type says: curl -d sends it as a form.
    delete request.headers["content-type"];
    if (!request.routeOptions.config.keyless) service.authorize(request.headers.authorization);
    done(null, payload);
  });
  app.addHook("onSend", (_, reply, payload, done) => {
    reply.raw.setTimeout(LIMITS.clientPatienceMs);
    done(null, payload);
  });
  app.register(async (scope) => addOperationRoutes(scope, service));
  for (const protocol of protocols) app.register(async (scope) => protocol.addRoutes(scope, service));
  return app;
}
