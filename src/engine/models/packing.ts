import type { Config } from "./config.ts";
import type { DecoderSpec, Packing } from "./types.ts";

/** The groups that kernels keep a scale for. A checkpoint's larger group is kept as several of these. */
export const KEPT_GROUPS = [128, 64, 32];

const USE_ANOTHER = "Use a bf16, f16 or f32 release, or a 4-bit AWQ or GPTQ one";

/** The widths of the inputs of the layers' matrices. */
export function inputWidths({ hiddenSize, headCount, headSize, intermediateSize, experts }: DecoderSpec): number[] {
  const dense = experts?.layers.every(Boolean) ? [] : [intermediateSize];
  return [hiddenSize, headCount * headSize, ...dense, ...(experts ? [experts.size] : [])];
}

function readGroupSize(config: Config, spec: DecoderSpec): number | null {
  const groupSize = config.is("group_size", -1) ? null : config.size("group_size", 128);
  if (groupSize !== null && groupSize % 32 !== 0)
    throw config.refusal("group_size", "it must be a multiple of 32, or -1");
  const width = inputWidths(spec).find((inputs) => inputs % (groupSize ?? 32) !== 0);
  if (width === undefined) return groupSize;
  throw config.refusal("group_size", `groups of ${groupSize ?? 32} do not divide a matrix's ${width} inputs`);
}

function awq(config: Config): Pick<Packing, "layout" | "reordered"> {
  for (const key of ["version", "format"]) {
    if (config.text(key, "gemm").toLowerCase() !== "gemm") throw config.refusal(key, 'only "gemm" is supported');
  }
  config.require("zero_point", true);
  return { layout: "awq", reordered: false };
}

function gptq(config: Config, spec: DecoderSpec): Pick<Packing, "layout" | "reordered"> {
  const key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const layout = config.text(key, "gptq");
  if (layout !== "gptq" && layout !== "gptq_v2") throw config.refusal(key, "only gptq and gptq_v2 are supported");
  config.require("is_marlin_format", false);
  config.require("pack_dtype", "int32");
  if (config.section("dynamic")) throw config.refusal("dynamic", "every layer must be quantised alike");
  const reordered =
    config.flag("desc_act", false) && !config.flag("static_groups", false) && !config.is("group_size", -1);
  if (reordered && spec.experts)
    throw config.refusal("desc_act", "experts' inputs must be in order. Use a release without it");
  return { layout, reordered };
}

/** How the layers' matrices are packed; undefined if they are floats. */
export function describePacking(model: Config, spec: DecoderSpec): Packing | undefined {
  const config = model.section("quantization_config");
  if (!config) return undefined;
  const method = config.text("quant_method", "quantised").toLowerCase();
  if (method !== "awq" && method !== "gptq") {
    throw model.refusal("quantization_config", `${method} weights are not supported. ${USE_ANOTHER}`);
  }
  config.require("bits", 4);
  config.require("lm_head", false);
  return { ...(method === "awq" ? awq(config) : gptq(config, spec)), groupSize: readGroupSize(config, spec) };
}
