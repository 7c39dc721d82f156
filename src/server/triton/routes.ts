import type { FastifyRequest } from "fastify";
import { callerOf, type HttpProtocol, KEYLESS } from "../http/protocol.ts";
import { readBody } from "./http-body.ts";
import { errorBody, HTTP_CALLS } from "./http-calls.ts";
import { checkModel, modelConfig, modelIndex, modelMetadata, serverMetadata } from "./model.ts";

/** A model's name may hold slashes, as a hub id does. */
const MODEL_PATH = /^(.*?)(?:\/versions\/([^/]+))?(?:\/(ready|config|generate|generate_stream|infer|stats))?$/s;

function routeOf({ params }: FastifyRequest) {
  const [, name = "", version = "", action] = MODEL_PATH.exec((params as { "*": string })["*"]) ?? [];
  return { model: { name, version }, action };
}

export const triton: HttpProtocol = {
  name: "triton",
  paths: /^\/+v2/,
  directions: "Post to /v2/models/ensemble/generate, generate_stream or infer.",
  errorBody,
  addRoutes(app, service) {
    // Only part of a body of infer is JSON.
    app.removeAllContentTypeParsers();
    app.addContentTypeParser("*", { parseAs: "buffer" }, async (_: unknown, bytes: Buffer) => bytes);

    function checkReady(): string {
      service.checkReady();
      return "";
    }
    app.get("/v2/health/live", KEYLESS, async () => (service.live ? "" : checkReady()));
    app.get("/v2/health/ready", KEYLESS, async () => checkReady());
    app.get("/v2", async () => serverMetadata(service));
    app.post("/v2/repository/index", async () => modelIndex(service));

    app.get("/v2/models/*", KEYLESS, async (request, reply) => {
      const { model, action } = routeOf(request);
      if (action === "ready") {
        checkModel(service, model);
        return checkReady();
      }
      service.authorize(request.headers.authorization);
      if (action === "config") return modelConfig(service, model);
      return action === undefined ? modelMetadata(service, model) : reply.callNotFound();
    });

    app.post("/v2/models/*", async (request, reply) => {
      const { model, action } = routeOf(request);
      const answer = HTTP_CALLS.get(action);
      if (!answer) return reply.callNotFound();
      checkModel(service, model);
      const body = await readBody(request);
      const caller = callerOf(request, triton.name);
      return answer({ service, caller, model: model.name, body, reply });
    });
  },
};
