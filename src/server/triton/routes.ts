import type { FastifyRequest } from "fastify";
import { z } from "zod";
import type { Tensor } from "../../protocols/triton/tensors.ts";
import { dataEvent, sendEvents } from "../http/event-stream.ts";
import { callerOf, type HttpProtocol, KEYLESS } from "../http/protocol.ts";
import { parseBody } from "../parse.ts";
import { Refusal } from "../refusal.ts";
import { Inference } from "./inference.ts";
import { readRows } from "./inputs.ts";
import { checkModel, modelConfig, modelIndex, modelMetadata, serverMetadata, VERSION } from "./model.ts";

const BODY = z.looseObject({ id: z.string().nullish(), parameters: z.looseObject({}).nullish() });

/** A model's name may hold slashes, as a hub id does. */
const MODEL_PATH = /^(.*?)(?:\/versions\/([^/]+))?(?:\/(ready|config|generate|generate_stream|infer|stats))?$/s;

function routeOf({ params }: FastifyRequest) {
  const [, name = "", version = "", action] = MODEL_PATH.exec((params as { "*": string })["*"]) ?? [];
  return { model: { name, version }, action };
}

const errorBody = ({ message }: Refusal) => ({ error: message });

export const triton: HttpProtocol = {
  name: "triton",
  pathPrefix: "/v2",
  errorBody,
  addRoutes(app, service) {
    function checkReady(): string {
      if (service.whyUnready) throw new Refusal("unavailable", service.whyUnready);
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
      if (action !== "generate" && action !== "generate_stream") {
        throw new Refusal(
          "not-found",
          "Over HTTP, post to the model's generate or generate_stream. For infer, use gRPC.",
        );
      }
      checkModel(service, model);
      const { id, parameters, ...fields } = parseBody(BODY, request.body);
      const rows = readRows([], [...Object.entries(fields), ...Object.entries(parameters ?? {})]);
      const inference = new Inference(service, callerOf(request, triton.name), rows);
      const json = (outputs: Tensor[]) => ({
        id: id ?? undefined,
        model_name: model.name,
        model_version: VERSION,
        ...Object.fromEntries(outputs.map(({ name, data }) => [name, data.length === 1 ? data[0] : data])),
      });
      if (action === "generate") return json(await inference.whole());
      await sendEvents(reply, inference.responses(), {
        events: (responses) => responses.map(({ outputs }) => dataEvent(json(outputs))).join(""),
        failure: (refusal) => dataEvent(errorBody(refusal)),
      });
    });
  },
};
