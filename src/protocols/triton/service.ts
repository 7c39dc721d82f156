import { loadService } from "../grpc-service.ts";
import type {
  InferRequest,
  InferResponse,
  ModelConfig,
  ModelEntry,
  ModelMetadata,
  ModelRef,
  ServerMetadata,
  StreamResponse,
} from "./wire.ts";

export const TRITON_SERVICE = loadService<{
  ServerLive: [object, { live: boolean }];
  ServerReady: [object, { ready: boolean }];
  ServerMetadata: [object, ServerMetadata];
  RepositoryIndex: [object, { models: ModelEntry[] }];
  ModelReady: [ModelRef, { ready: boolean }];
  ModelMetadata: [ModelRef, ModelMetadata];
  ModelConfig: [ModelRef, { config: ModelConfig }];
  ModelInfer: [InferRequest, InferResponse];
  ModelStreamInfer: [InferRequest, StreamResponse];
}>("triton/inference.proto", "inference.GRPCInferenceService");
