import { z } from "zod";
import { describeValue } from "../../engine/describe-value.ts";
import { DEFAULT_SUFFIX, type RestReply } from "../../protocols/mii/wire.ts";
import { callerOf, type HttpProtocol, KEYLESS } from "../http/protocol.ts";
import { namesInUrls } from "../model-names.ts";
import { parseBody } from "../parse.ts";
import { invalid, Refusal } from "../refusal.ts";
import { readRequest, TEXTS } from "./request.ts";

const BODY = z.looseObject({ prompts: TEXTS });

export const mii: HttpProtocol = {
  name: "mii",
  paths: /^\/+(mii|healthz)/,
  directions: "Post to /mii/NAME, with the name of the model.",
  errorBody: ({ message }) => ({ message }),
  addRoutes(app, service) {
    app.get("/healthz", KEYLESS, async () => {
      service.checkReady();
      return "ok";
    });

    const deployments = namesInUrls(service.modelName).flatMap((name) => [name, name + DEFAULT_SUFFIX]);
    app.post<{ Params: { "*": string } }>("/mii/*", async (request): Promise<RestReply[]> => {
      const asked = request.params["*"];
      if (!deployments.includes(asked)) {
        const fix = `Post to /mii/${deployments[0]}, or start the server with yours as --model-name.`;
        throw new Refusal("not-found", `There is no deployment ${describeValue(asked)}. ${fix}`);
      }
      const { prompts, ...kwargs } = parseBody(BODY, request.body);
      const { generation, stream, echo } = readRequest([prompts].flat(), kwargs);
      if (stream) throw invalid("stream", "is not supported over REST. Use gRPC's GeneratorReplyStream");
      const results = await service.complete(callerOf(request, mii.name), generation);
      return results.map(({ index, text, promptTokens, outputTokens, finishReason }) => ({
        generated_text: echo(index) + text,
        prompt_length: promptTokens,
        generated_length: outputTokens,
        finish_reason: finishReason,
      }));
    });
  },
};
