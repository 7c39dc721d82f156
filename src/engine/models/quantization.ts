import type { Config } from "./config.ts";
import { type Graph, listWeights } from "./graph.ts";

/** How a checkpoint stores its linear weights in 4 bits. */
export interface Quantization {
  method: "awq" | "gptq" | "gptq_v2";
  /** The inputs that share a scale; null for all of a matrix's. */
  groupSize: number | null;
  /** GPTQ's `desc_act`: the inputs of a group are not neighbors. */
  actOrder: boolean;
}

/** The group sizes that kernels support. A checkpoint's larger group is kept as several of these. */
export const KERNEL_GROUP_SIZES = [128, 64, 32];

const USE_ANOTHER = "Use a bf16, f16 or f32 release, or a 4-bit AWQ or GPTQ one";

const listLinears = (graph: Graph) => listWeights(graph).filter(({ role }) => role === "linear");

function readGroupSize(config: Config, graph: Graph): number | null {
  const groupSize = config.is("group_size", -1) ? null : config.size("group_size", 128);
  if (groupSize !== null && groupSize % 32 !== 0) {
    throw config.refusal("group_size", "it must be a multiple of 32, or -1");
  }
  const misfit = listLinears(graph).find(({ columns }) => columns.size % (groupSize ?? 32) !== 0);
  if (!misfit) return groupSize;
  throw config.refusal(
    "group_size",
    `groups of ${groupSize ?? 32} do not divide a matrix's ${misfit.columns.size} inputs`,
  );
}

function readAwq(config: Config): Omit<Quantization, "groupSize"> {
  for (const key of ["version", "format"]) {
    if (config.text(key, "gemm").toLowerCase() !== "gemm") throw config.refusal(key, 'only "gemm" is supported');
  }
  config.require("zero_point", true);
  return { method: "awq", actOrder: false };
}

function readGptq(config: Config, graph: Graph): Omit<Quantization, "groupSize"> {
  const key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const method = config.text(key, "gptq");
  if (method !== "gptq" && method !== "gptq_v2") throw config.refusal(key, "only gptq and gptq_v2 are supported");
  config.require("is_marlin_format", false);
  config.require("pack_dtype", "int32");
  if (config.section("dynamic")) throw config.refusal("dynamic", "every layer must be quantized alike");
  const actOrder =
    config.flag("desc_act", false) && !config.flag("static_groups", false) && !config.is("group_size", -1);
  if (actOrder && listLinears(graph).some(({ experts }) => experts)) {
    throw config.refusal("desc_act", "experts' inputs must be in order. Use a release without it");
  }
  return { method, actOrder };
}

/** Undefined if the checkpoint's weights are floats. */
export function readQuantization(model: Config, graph: Graph): Quantization | undefined {
  const config = model.section("quantization_config");
  if (!config) return undefined;
  const method = config.text("quant_method", "quantized").toLowerCase();
  if (method !== "awq" && method !== "gptq") {
    throw model.refusal("quantization_config", `${method} weights are not supported. ${USE_ANOTHER}`);
  }
  config.require("bits", 4);
  config.require("lm_head", false);
  return { ...(method === "awq" ? readAwq(config) : readGptq(config, graph)), groupSize: readGroupSize(config, graph) };
}

/** What a 4-bit release of this graph would be; undefined if its sizes allow none. */
export function assumeQuantization(graph: Graph, method: "awq" | "gptq"): Quantization | undefined {
  const linears = listLinears(graph);
  const groupSize = KERNEL_GROUP_SIZES.find((size) => linears.every(({ columns }) => columns.size % size === 0));
  return groupSize ? { method, groupSize, actOrder: false } : undefined;
}
