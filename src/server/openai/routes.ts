import { type HttpProtocol, KEYLESS } from "../http/protocol.ts";
import { HTTP_STATUS, Refusal } from "../refusal.ts";

export const openAi: HttpProtocol = {
  name: "openai",
  pathPrefix: "/v1",
  errorBody: ({ kind, message, field }) => ({
    error: { message, type: kind, param: field ?? null, code: HTTP_STATUS[kind] },
  }),
  addRoutes(app, service) {
    app.get("/health", KEYLESS, async () => {
      if (service.whyUnready) throw new Refusal("unavailable", service.whyUnready);
      return { status: "ok" };
    });
    app.get("/metrics", KEYLESS, (_, reply) => {
      const { registry } = service.metrics;
      reply.type(registry.contentType);
      return registry.metrics();
    });
  },
};
