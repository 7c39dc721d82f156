import { z } from "zod";
import { describeValue } from "../../errors.ts";
import { DEFAULT_SUFFIX, type RestReply } from "../../protocols/mii/wire.ts";
import { ApiError, invalidParam } from "../api-error.ts";
import { type HttpProtocol, identifyCaller, NO_AUTH } from "../http/protocol.ts";
import { listUrlNames } from "../model-names.ts";
import { parseBody } from "../parse-body.ts";
import { readRequest, TEXTS } from "./request.ts";

const BODY = z.looseObject({ prompts: TEXTS });

export const mii: HttpProtocol = {
  name: "mii",
  paths: /^\/+(mii|healthz)/,
  notFoundHint: "Post to /mii/NAME, with the name of the model.",
  errorBody: ({ message }) => ({ message }),
  addRoutes(app, service) {
    app.get("/healthz", NO_AUTH, async () => {
      service.checkReady();
      return "ok";
    });

    const deployments = listUrlNames(service.modelName).flatMap((name) => [name, name + DEFAULT_SUFFIX]);
    app.post<{ Params: { "*": string } }>("/mii/*", async (request): Promise<RestReply[]> => {
      const asked = request.params["*"];
      if (!deployments.includes(asked)) {
        const fix = `Post to /mii/${deployments[0]}, or start the server with yours as --model-name.`;
        throw new ApiError("not-found", `There is no deployment ${describeValue(asked)}. ${fix}`);
      }
      const { prompts, ...kwargs } = parseBody(BODY, request.body);
      const { generation, stream, echo } = readRequest([prompts].flat(), kwargs);
      if (stream) throw invalidParam("stream", "is not supported over REST. Use gRPC's GeneratorReplyStream");
      const results = await service.complete(identifyCaller(request, mii.name), generation);
      return results.map(({ index, text, promptTokens, outputTokens, finishReason }) => ({
        generated_text: echo(index) + text,
        prompt_length: promptTokens,
        generated_length: outputTokens,
        finish_reason: finishReason,
      }));
    });
  },
};
