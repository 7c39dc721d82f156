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
import { textOf } from "../../protocols/text.ts";
import { callerOf, type GrpcProtocol, refuse, sender, unary } from "../grpc/call.ts";
import { Refusal } from "../refusal.ts";
import type { Caller } from "../request.ts";
import type { Service } from "../service.ts";
import { readRequest } from "./request.ts";

const NAME = "mii-grpc";

function read({ request, query_kwargs }: GrpcRequest) {
  const prompts = request.map((bytes) => textOf("request", bytes));
  return readRequest(prompts, unpackKwargs(query_kwargs));
}

function reply(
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

async function wholeReplies(service: Service, caller: Caller, request: GrpcRequest): Promise<GrpcReplies> {
  const { generation, echo } = read(request);
  // MII has no health call, and this is how to ask whether it is there.
  if (generation.prompts.length === 0) return { response: [] };
  const results = await service.complete(caller, generation);
  return { response: results.map((result) => reply(echo(result.index) + result.text, result, result.finishReason)) };
}

async function* streamedReplies(service: Service, caller: Caller, request: GrpcRequest): AsyncGenerator<GrpcReplies> {
  if (request.request.length !== 1) {
    throw new Refusal("invalid", `A stream takes one prompt, not ${request.request.length}. Make a call for each.`);
  }
  const { generation, stream, echo, promptTokens } = read(request);
  if (!stream) return yield await wholeReplies(service, caller, request);
  let outputTokens = 0;
  for await (const updates of service.stream(caller, generation)) {
    for (const { text, tokenIds, result } of updates) {
      const start = outputTokens === 0 ? echo(0) : "";
      outputTokens += tokenIds.length;
      const counts = { promptTokens: promptTokens[0] as number, outputTokens };
      if (tokenIds.length > 0 || text !== "") yield { response: [reply(start + text, counts, UNFINISHED)] };
      if (result) yield { response: [reply("", counts, result.finishReason)] };
    }
  }
}

export const miiGrpc: GrpcProtocol = {
  name: NAME,
  definition: MII_SERVICE,
  keyless: [],
  bulkField: 1,
  handlers: (service) => ({
    GeneratorReply: unary(service, NAME, (request: GrpcRequest, caller) => wholeReplies(service, caller, request)),
    async GeneratorReplyStream(call: ServerWritableStream<GrpcRequest, GrpcReplies>) {
      const caller = callerOf(call, NAME);
      const send = sender<GrpcReplies>(call, caller.signal);
      try {
        for await (const replies of streamedReplies(service, caller, call.request)) await send(replies);
        call.end();
      } catch (error) {
        call.emit("error", refuse(service, caller, error));
      }
    },
  }),
};
