import type { FastifyReply } from "fastify";
import { sendEvents } from "../http/event-stream.ts";
import { jsonPayload } from "../http/json-response.ts";
import { type HttpProtocol, identifyCaller } from "../http/protocol.ts";
import type { GenerationRequest } from "../request.ts";
import type { Service } from "../service.ts";
import { checkModel } from "./body.ts";
import { type OpenAiRequest, readChat, readCompletion } from "./request.ts";
import { errorBody, ResponseWriter, type Route } from "./response.ts";
import { addTokenizerRoutes } from "./tokenize.ts";

const NAME = "openai";

async function generate(route: Route, parsed: OpenAiRequest, service: Service, reply: FastifyReply) {
  const caller = identifyCaller(reply.request, NAME);
  const writer = new ResponseWriter(route, parsed, service, caller.id);
  const request: GenerationRequest = {
    ...parsed.generation,
    onPrompt: ({ prompt }) => writer.prompts.push(prompt),
    onPromptLogprobs: (steps) => writer.promptLogprobs.push(steps),
  };
  if (parsed.stream) return sendEvents(reply, service.stream(caller, request), writer);
  return jsonPayload(reply, writer.fullResponse(await service.complete(caller, request)));
}

export const openAi: HttpProtocol = {
  name: NAME,
  paths: /^\/+v1/,
  notFoundHint: "Post to /v1/chat/completions or /v1/completions. An OpenAI client's base URL ends in /v1.",
  errorBody,
  addRoutes(app, service) {
    const model = {
      id: service.modelName,
      object: "model",
      created: Math.floor(Date.now() / 1000),
      owned_by: "llmbench",
      // Load generators load the tokenizer that `root` names.
      root: service.info.model,
      parent: null,
      max_model_len: service.info.sessionLen,
    };
    app.get("/v1/models", async () => ({ object: "list", data: [model] }));
    app.get<{ Params: { "*": string } }>("/v1/models/*", async ({ params }) => {
      checkModel(params["*"], service);
      return model;
    });
    app.post("/v1/completions", ({ body }, reply) =>
      generate("completion", readCompletion(body, service), service, reply),
    );
    app.post("/v1/chat/completions", ({ body }, reply) => generate("chat", readChat(body, service), service, reply));
    addTokenizerRoutes(app, service);
  },
};
