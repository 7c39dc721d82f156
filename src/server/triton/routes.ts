import type { FastifyRequest } from "fastify";
import { type HttpProtocol, identifyCaller, NO_AUTH } from "../http/protocol.ts";
import { errorBody, HTTP_CALLS, readBody } from "./http-calls.ts";
import { checkModel, modelConfig, modelIndex, modelMetadata, SERVER_METADATA } from "./model.ts";

/** A model's name may hold slashes, as a hub id does. */
const MODEL_PATH = /^(.*?)(?:\/versions\/([^/]+))?(?:\/(ready|config|generate|generate_stream|infer|stats))?$/s;

function parseModelPath({ params }: FastifyRequest) {
  const [, name = "", version = "", action] = MODEL_PATH.exec((params as { "*": string })["*"]) ?? [];
  return { model: { name, version }, action };
}

export const triton: HttpProtocol = {
  name: "triton",
  paths: /^\/+v2/,
  notFoundHint: "Post to /v2/models/ensemble/generate, generate_stream or infer.",
  errorBody,
  addRoutes(app, service) {
    // Only part of a body of infer is JSON.
    app.removeAllContentTypeParsers();
    app.addContentTypeParser("*", { parseAs: "buffer" }, async (_: unknown, bytes: Buffer) => bytes);

    function checkReady(): string {
      service.checkReady();
      return "";
    }
    app.get("/v2/health/live", NO_AUTH, async () => (service.live ? "" : checkReady()));
    app.get("/v2/health/ready", NO_AUTH, async () => checkReady());
    app.get("/v2", async () => SERVER_METADATA);
    app.post("/v2/repository/index", async () => modelIndex(service));

    app.get("/v2/models/*", NO_AUTH, async (request, reply) => {
      const { model, action } = parseModelPath(request);
      if (action === "ready") {
        checkModel(service, model);
        return checkReady();
      }
      service.authorize(request.headers.authorization);
      if (action === "config") return modelConfig(service, model);
      return action === undefined ? modelMetadata(service, model) : reply.callNotFound();
    });

    app.post("/v2/models/*", async (request, reply) => {
      const { model, action } = parseModelPath(request);
      const handler = HTTP_CALLS.get(action);
      if (!handler) return reply.callNotFound();
      checkModel(service, model);
      const body = await readBody(request);
      const caller = identifyCaller(request, triton.name);
      return handler({ service, caller, model: model.name, body, reply });
    });
  },
};
