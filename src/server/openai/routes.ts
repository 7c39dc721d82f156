import type { FastifyReply } from "fastify";
import { sendEvents } from "../http/event-stream.ts";
import { callerOf, type HttpProtocol } from "../http/protocol.ts";
import type { GenerationRequest } from "../request.ts";
import type { Service } from "../service.ts";
import { Answer, type Route } from "./answer.ts";
import { checkModel } from "./body.ts";
import { errorBody } from "./errors.ts";
import { type Order, readChat, readCompletion } from "./requests.ts";
import { addTokenizerRoutes } from "./tokenize.ts";

const NAME = "openai";

async function generate(route: Route, order: Order, service: Service, reply: FastifyReply) {
  const caller = callerOf(reply.request, NAME);
  const answer = new Answer(route, order, service, caller.id);
  const request: GenerationRequest = { ...order.generation, onPrompt: ({ prompt }) => answer.prompts.push(prompt) };
  if (order.stream) return sendEvents(reply, service.stream(caller, request), answer);
  return answer.whole(await service.complete(caller, request));
}

export const openAi: HttpProtocol = {
  name: NAME,
  paths: /^\/+v1/,
  directions: "Post to /v1/chat/completions or /v1/completions. An OpenAI client's base URL ends in /v1.",
  errorBody,
  addRoutes(app, service) {
    const model = {
      id: service.modelName,
      object: "model",
      created: Math.floor(Date.now() / 1000),
      owned_by: "llmbench",
      // Load generators take their tokenizer from it.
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
