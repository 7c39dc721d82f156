import { InputError } from "../errors.ts";
import { inputWidths, KEPT_GROUPS } from "./models/packing.ts";
import type { DecoderSpec, Model } from "./models/types.ts";
import { optionName } from "./options.ts";
import type { PipelineOptions } from "./types.ts";

/** How a model is split among ranks, and how narrow its numbers are. 0 bits leaves them floats. */
export interface Storage {
  ranks: number;
  layerBits: 0 | 4 | 8;
  /** The embedding's and the head's. */
  tableBits: 0 | 8;
  cacheBits: 0 | 4 | 8;
  /** The inputs to each scale of 4-bit weights, in memory; else 0. */
  packedGroup: number;
}

type StorageOptions = Pick<PipelineOptions, "tp" | "quantPolicy" | "quantize">;

/** As a 4-bit release of a model of floats would be; undefined if there can be none. */
export function asPacked(spec: DecoderSpec, layout: "awq" | "gptq"): DecoderSpec | undefined {
  const groupSize = KEPT_GROUPS.find((size) => inputWidths(spec).every((width) => width % size === 0));
  return spec.packing || !groupSize ? undefined : { ...spec, packing: { layout, groupSize, reordered: false } };
}

/** Holds `modelFormat` against the config. With no real weights to contradict it, it may pack a model that is not. */
export function withModelFormat(model: Model, { modelFormat, dummyWeights }: PipelineOptions): Model {
  const { spec } = model;
  const declared = spec.packing?.layout.replace("_v2", "") ?? "hf";
  if (modelFormat === undefined || modelFormat === declared) return model;
  const packed = dummyWeights && modelFormat !== "hf" && asPacked(spec, modelFormat);
  if (packed) return { ...model, spec: packed };
  const found = spec.packing ? `is ${declared}` : "has no quantization_config";
  const instead = spec.packing ? "" : `; ${optionName("quantize")} makes any model smaller as it loads`;
  throw new InputError(
    `${optionName("modelFormat")} is ${modelFormat}, but the config of ${model.name} ${found}. Leave it out${instead}.`,
  );
}

/** The feed-forward widths that ranks share. */
const sharedWidths = (spec: DecoderSpec) => inputWidths(spec).slice(2);

/** The largest group that no rank's share of a matrix cuts through, and that leaves each rank some. */
function keptGroup(spec: DecoderSpec, ranks: number): number | undefined {
  const sizes = [spec.packing?.groupSize ?? 0, (spec.headCount * spec.headSize) / ranks, ...inputWidths(spec)];
  return KEPT_GROUPS.find(
    (group) => sizes.every((size) => size % group === 0) && sharedWidths(spec).every((width) => width >= group * ranks),
  );
}

/** Why the model cannot be split so; undefined if it can. */
function obstacle(spec: DecoderSpec, ranks: number): string | undefined {
  const { headCount, kvHeadCount, vocabSize, packing } = spec;
  if (headCount % ranks !== 0) return `it does not divide the ${headCount} attention heads`;
  if (kvHeadCount % ranks !== 0 && ranks % kvHeadCount !== 0) {
    return `it neither divides the ${kvHeadCount} key-value heads nor is a multiple of them`;
  }
  if (ranks > 1 && packing?.reordered) return "a GPTQ matrix with desc_act cannot be split by its inputs";
  const narrow =
    Math.ceil(vocabSize / ranks) * (ranks - 1) >= vocabSize ||
    sharedWidths(spec).some((width) => Math.ceil(width / 8) < ranks) ||
    (packing && !keptGroup(spec, ranks));
  return narrow ? "the matrices are too narrow to share among so many" : undefined;
}

export function possibleRanks(spec: DecoderSpec): number[] {
  return Array.from({ length: spec.headCount }, (_, index) => index + 1).filter((ranks) => !obstacle(spec, ranks));
}

/** Refuses a number of ranks that the model cannot be split among. */
export function storageOf(
  spec: DecoderSpec,
  { tp = 1, quantPolicy = 0, quantize }: StorageOptions,
  onGpu: boolean,
): Storage {
  const reason = obstacle(spec, tp);
  if (reason) {
    const possible = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(possibleRanks(spec).map(String));
    throw new InputError(`${optionName("tp")} is ${tp}, but ${reason}. Use ${possible}.`);
  }
  const rounded = quantize === "int8" ? 8 : 0;
  return {
    ranks: tp,
    layerBits: spec.packing ? 4 : rounded,
    tableBits: onGpu ? 0 : rounded,
    cacheBits: quantPolicy,
    packedGroup: (spec.packing && keptGroup(spec, tp)) ?? 0,
  };
}

/** What the rank with the most holds, as a model of its own. Mirrors `Config::of_rank` in native/model/config.cpp. */
export function widestRank(spec: DecoderSpec, { ranks, packedGroup }: Storage): DecoderSpec {
  const unit = packedGroup || 8;
  const share = (width: number) => Math.min(width, Math.ceil(width / unit / ranks) * unit);
  return {
    ...spec,
    vocabSize: Math.ceil(spec.vocabSize / ranks),
    headCount: spec.headCount / ranks,
    kvHeadCount: Math.ceil(spec.kvHeadCount / ranks),
    intermediateSize: share(spec.intermediateSize),
    ...(spec.experts && { experts: { ...spec.experts, size: share(spec.experts.size) } }),
  };
}
