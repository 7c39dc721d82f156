import type { ServerWritableStream } from "@grpc/grpc-js";
import type { Result } from "../../engine/types.ts";
import { MII_SERVICE } from "../../protocols/mii/service.ts";
import {
  type GrpcReplies,
  type GrpcReply,
  type GrpcRequest,
  UNFINISHED,
  unpackKwargs,
} from "../../protocols/mii/wire.ts";
import { decodeText } from "../../protocols/text.ts";
import { ApiError } from "../api-error.ts";
import { createSender, type GrpcProtocol, identifyCaller, toGrpcStatus, unary } from "../grpc/call.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";
import { readRequest } from "./request.ts";

const NAME = "mii-grpc";

function readGrpcRequest({ request, query_kwargs }: GrpcRequest) {
  const prompts = request.map((bytes) => decodeText("request", bytes));
  return readRequest(prompts, unpackKwargs(query_kwargs));
}

function buildReply(
  response: string,
  counts: Pick<Result, "promptTokens" | "outputTokens">,
  finishReason: string,
): GrpcReply {
  const { promptTokens, outputTokens } = counts;
  // MII never fills in its times.
  const times = { time_taken: -1, model_time_taken: -1 };
  return {
    response,
    finish_reason: finishReason,
    prompt_tokens: promptTokens,
    generated_tokens: outputTokens,
    ...times,
  };
}

async function completeReplies(service: Service, caller: Caller, request: GrpcRequest): Promise<GrpcReplies> {
  const { generation, echo } = readGrpcRequest(request);
  // MII has no health call, so clients probe it with an empty request.
  if (generation.prompts.length === 0) return { response: [] };
  const results = await service.complete(caller, generation);
  return {
    response: results.map((result) => buildReply(echo(result.index) + result.text, result, result.finishReason)),
  };
}

async function* streamReplies(service: Service, caller: Caller, request: GrpcRequest): AsyncGenerator<GrpcReplies> {
  if (request.request.length !== 1) {
    throw new ApiError("invalid", `A stream takes one prompt, not ${request.request.length}. Make a call for each.`);
  }
  const { generation, stream, echo, promptTokens } = readGrpcRequest(request);
  if (!stream) return yield await completeReplies(service, caller, request);
  let outputTokens = 0;
  for await (const updates of service.stream(caller, generation)) {
    for (const { text, tokenIds, result } of updates) {
      const start = outputTokens === 0 ? echo(0) : "";
      outputTokens += tokenIds.length;
      const counts = { promptTokens: promptTokens[0] as number, outputTokens };
      if (tokenIds.length > 0 || text !== "") yield { response: [buildReply(start + text, counts, UNFINISHED)] };
      if (result) yield { response: [buildReply("", counts, result.finishReason)] };
    }
  }
}

export const miiGrpc: GrpcProtocol = {
  name: NAME,
  definition: MII_SERVICE,
  noAuth: [],
  textFieldNumber: 1,
  handlers: (service) => ({
    GeneratorReply: unary(service, NAME, (request: GrpcRequest, caller) => completeReplies(service, caller, request)),
    async GeneratorReplyStream(call: ServerWritableStream<GrpcRequest, GrpcReplies>) {
      const caller = identifyCaller(call, NAME);
      const send = createSender<GrpcReplies>(call, caller.signal);
      try {
        for await (const replies of streamReplies(service, caller, call.request)) await send(replies);
        call.end();
      } catch (error) {
        call.emit("error", toGrpcStatus(service, caller, error));
      }
    },
  }),
};
