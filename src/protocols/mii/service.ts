import { loadService } from "../grpc-service.ts";
import type { GrpcReplies, GrpcRequest } from "./wire.ts";

export const MII_SERVICE = loadService<{
  GeneratorReply: [GrpcRequest, GrpcReplies];
  GeneratorReplyStream: [GrpcRequest, GrpcReplies];
}>("mii/modelresponse.proto", "modelresponse.ModelResponse");
