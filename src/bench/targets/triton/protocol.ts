import type { ModelConfig } from "../../../protocols/triton/wire.ts";
import type { Protocol } from "../protocol.ts";
import { GRPC_SCHEMES, isGrpc } from "../protocol.ts";
import { canStream, findModel } from "./catalog.ts";
import { httpCatalog, modelUrl, openHttp, parseRoute } from "./http.ts";
import { requestFields } from "./inputs.ts";

export const TRITON: Protocol<{ config: ModelConfig; version: string }> = {
  name: "triton",
  schemes: ["http:", "https:", ...GRPC_SCHEMES],

  async discover(endpoint, context) {
    const { url } = endpoint;
    const grpc = isGrpc(url) ? await import("./grpc.ts") : undefined;
    const catalog = await (grpc ? grpc.grpcCatalog(endpoint) : httpCatalog(endpoint, context));
    if (!catalog) return undefined;
    const { base, name, version, action } = parseRoute(url);
    const config = await findModel(catalog, endpoint.model ?? name, version);

    const unstreamed = action === "generate" || !(await canStream(catalog, config));
    const stream = context.generation.stream && !unstreamed;
    // Whatever cannot be sent is refused now, and not by every request.
    const sample = requestFields(config, { ...context.generation, stream })({ prompt: "", outputTokens: 1 });
    grpc?.inferRequest(config, sample);

    const route = action ?? (stream ? "generate_stream" : "generate");
    return {
      protocol: TRITON.name,
      software: catalog.server === "llmbench" ? "llmbench" : "triton",
      version: typeof catalog.version === "string" ? catalog.version : undefined,
      model: config.name,
      url: grpc ? url : `${modelUrl(base, { name: config.name, version })}/${route}`,
      // Triton's own are on another port, which only the user can name.
      metricsUrl: grpc ? undefined : base.replace(/v2$/, "metrics"),
      unstreamed,
      details: { config, version },
    };
  },

  async open(server, endpoint, generation) {
    const { config, version } = server.details;
    if (isGrpc(server.url)) return (await import("./grpc.ts")).openGrpc(config, version, endpoint, generation);
    return openHttp(server, config, endpoint, generation);
  },
};
