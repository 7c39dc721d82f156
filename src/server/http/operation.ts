import type { FastifyInstance } from "fastify";
import type { Service } from "../service.ts";
import { KEYLESS } from "./protocol.ts";

/** What probes, routers and dashboards read. They poll, so none of it is logged. */
export function addOperationRoutes(app: FastifyInstance, service: Service): void {
  app.get("/health", KEYLESS, (_, reply) => {
    const reason = service.whyUnready;
    reply.code(reason ? 503 : 200).send(reason ? { status: "unavailable", reason } : { status: "ok" });
  });
  app.get("/metrics", KEYLESS, (_, reply) => {
    const { registry } = service.metrics;
    reply.type(registry.contentType);
    return registry.metrics();
  });
  app.get("/version", KEYLESS, async () => ({ version: service.version }));
}
