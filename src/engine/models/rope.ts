import type { Config } from "./config.ts";
import type { DecoderSpec, DynamicRope } from "./types.ts";

// transformers computes frequencies in f32. Their last bit matters, since a position of 100,000 multiplies it.
const f32 = Math.fround;

interface RopeInput {
  parameters: Config;
  theta: number;
  /** theta ^ (2i / headSize), the reciprocal of each unscaled frequency. */
  periods: number[];
  /** The context that the model had before it was extended. */
  originalPositions: number;
  maxPositions: number;
}

interface Rope {
  frequencies: number[];
  scale?: number;
  maxPositions?: number;
  dynamic?: DynamicRope;
}

const clampToUnit = (value: number) => Math.min(Math.max(value, 0), 1);

function unscaled({ periods }: RopeInput): Rope {
  return { frequencies: periods.map((period) => f32(1 / period)) };
}

function linear(input: RopeInput): Rope {
  const factor = f32(input.parameters.positive("factor"));
  return {
    frequencies: unscaled(input).frequencies.map((frequency) => f32(frequency / factor)),
    maxPositions: Math.max(input.maxPositions, Math.floor(factor * input.originalPositions)),
  };
}

function dynamic(input: RopeInput): Rope {
  return { ...unscaled(input), dynamic: { factor: input.parameters.positive("factor"), from: input.maxPositions } };
}

function llama3(input: RopeInput): Rope {
  const { parameters, originalPositions } = input;
  const factor = f32(parameters.positive("factor"));
  const low = parameters.positive("low_freq_factor");
  const high = parameters.positive("high_freq_factor");
  if (high <= low) throw parameters.refusal("high_freq_factor", "it must be above low_freq_factor");
  const frequencies = unscaled(input).frequencies.map((frequency) => {
    // PyTorch divides a number by a tensor through the tensor's reciprocal.
    const wavelength = f32(f32(1 / frequency) * f32(2 * Math.PI));
    const turns = f32(f32(1 / wavelength) * originalPositions);
    const kept = clampToUnit(f32(f32(turns - low) / (high - low)));
    return f32(f32(f32(f32(1 - kept) * frequency) / factor) + f32(kept * frequency));
  });
  return { frequencies };
}

function yarnScale(parameters: Config, factor: number): number {
  const growth = (weight: number) => 1 + 0.1 * weight * Math.log(Math.max(factor, 1));
  const weighted = parameters.has("mscale") && parameters.has("mscale_all_dim");
  return parameters.positive(
    "attention_factor",
    weighted ? growth(parameters.positive("mscale")) / growth(parameters.positive("mscale_all_dim")) : growth(1),
  );
}

function yarn({ parameters, theta, periods, originalPositions, maxPositions }: RopeInput): Rope {
  const factor = parameters.positive("factor", maxPositions / originalPositions);
  const pairTurning = (turns: number) =>
    (periods.length * Math.log(originalPositions / (2 * Math.PI * turns))) / Math.log(theta);
  const fast = pairTurning(parameters.positive("beta_fast", 32));
  const slow = pairTurning(parameters.positive("beta_slow", 1));
  const truncate = parameters.flag("truncate", true);
  const first = Math.max(truncate ? Math.floor(fast) : fast, 0);
  const last = Math.min(truncate ? Math.ceil(slow) : slow, 2 * periods.length - 1);
  const frequencies = periods.map((period, pair) => {
    const kept = f32(1 - clampToUnit(f32(f32(pair - f32(first)) / f32(last - first || 0.001))));
    const stretched = f32(1 / f32(f32(factor) * period));
    return f32(f32(stretched * f32(1 - kept)) + f32(f32(1 / period) * kept));
  });
  return {
    frequencies,
    scale: yarnScale(parameters, factor),
    // Qwen's users add YaRN to a config and leave max_position_embeddings as it was.
    maxPositions: Math.max(maxPositions, Math.floor(factor * originalPositions)),
  };
}

const ROPE_KINDS = new Map(Object.entries({ default: unscaled, dynamic, linear, llama3, yarn }));

/** Reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`. */
export function describeRope(
  config: Config,
  headSize: number,
  maxPositions: number,
  defaultTheta = 10_000,
): { positions: DecoderSpec["positions"]; maxPositions: number } {
  const section = config.section("rope_scaling") ?? config.section("rope_parameters");
  const parameters = section ?? config;
  config.require("partial_rotary_factor", 1);
  parameters.require("partial_rotary_factor", 1);
  for (const key of ["full_attention", "sliding_attention", "mrope_section"]) {
    if (section?.has(key)) throw section.refusal(key, "only one rope for all layers and positions is supported");
  }

  const kindKey = parameters.has("rope_type") ? "rope_type" : "type";
  const compute = ROPE_KINDS.get(section?.text(kindKey, "default") ?? "default");
  if (!compute) throw parameters.refusal(kindKey, `the supported kinds are ${[...ROPE_KINDS.keys()].join(", ")}`);

  const theta = parameters.positive("rope_theta", config.positive("rope_theta", defaultTheta));
  const originalKey = "original_max_position_embeddings";
  const rope = compute({
    parameters,
    theta,
    periods: Array.from({ length: headSize / 2 }, (_, pair) => f32(f32(theta) ** f32((2 * pair) / headSize))),
    originalPositions: config.size(originalKey, parameters.size(originalKey, maxPositions)),
    maxPositions,
  });
  if (!rope.frequencies.every(Number.isFinite)) {
    throw parameters.refusal("rope_theta", "with the rope's other settings that gives frequencies that are not finite");
  }
  return {
    positions: {
      kind: "rope",
      frequencies: rope.frequencies,
      scale: rope.scale ?? 1,
      ...(rope.dynamic && { dynamic: rope.dynamic }),
    },
    maxPositions: rope.maxPositions ?? maxPositions,
  };
}

export function dynamicRopeOf({ positions }: DecoderSpec): DynamicRope | undefined {
  return positions.kind === "rope" ? positions.dynamic : undefined;
}

/**
 * What multiplies rope's base at a position. As in transformers, a prompt is rotated for its whole length, and each
 * later token for the length that it brings the sequence to. So a position has the same keys whenever it is computed.
 */
export function ropeThetaScale(spec: DecoderSpec, promptLength: number, position: number): number {
  const dynamic = dynamicRopeOf(spec);
  const length = Math.max(promptLength, position + 1);
  if (!dynamic || length <= dynamic.from) return 1;
  return ((dynamic.factor * length) / dynamic.from - (dynamic.factor - 1)) ** (spec.headSize / (spec.headSize - 2));
}
