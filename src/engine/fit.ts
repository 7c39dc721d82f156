// Whether a model fits a given memory, from its config alone, by the same plan that loading follows.
import { InputError } from "../errors.ts";
import { GPU_RESERVE_BYTES, RUNTIME_BYTES } from "./memory-plan.ts";
import type { DecoderSpec, FloatFormat } from "./models/types.ts";
import { blockBytes, gpuWorkspaceBytes, weightBytes } from "./native/footprint.ts";
import { gpuLimitsOf, planCpu, planGpu, type SizedOptions } from "./plan.ts";
import { asPacked, possibleRanks, type Storage, storageOf } from "./storage.ts";

/** What CUDA itself takes from a card, before anything is loaded. It varies with the driver. */
const CUDA_CONTEXT_BYTES = 550e6;
const MOST_SUGGESTED_RANKS = 8;

export interface Memory {
  onGpu: boolean;
  /** Each card's, or all that the ranks on a CPU have together. */
  bytes: number;
}

/** Sizes are those of one rank. */
export interface Fit {
  storage: Storage;
  format: FloatFormat;
  weightBytes: number;
  workspaceBytes: number;
  bytesPerToken: number;
  /** 0 if the model does not fit. */
  tokens: number;
  /** Why loading would be refused. */
  refusal?: string;
}

export function fitOf(spec: DecoderSpec, declared: FloatFormat, options: SizedOptions, { onGpu, bytes }: Memory): Fit {
  const storage = storageOf(spec, options, onGpu);
  const format = onGpu && declared === "f32" ? "f16" : declared;
  const sizes = {
    storage,
    format,
    weightBytes: weightBytes(spec, format, storage),
    workspaceBytes: onGpu
      ? gpuWorkspaceBytes(spec, gpuLimitsOf(options), storage) + GPU_RESERVE_BYTES + CUDA_CONTEXT_BYTES
      : RUNTIME_BYTES / storage.ranks,
    bytesPerToken: blockBytes(spec, format, 1, storage),
  };
  try {
    // The CPU's pool is otherwise no larger than a full batch can use.
    const { scheduling } = onGpu
      ? planGpu(spec, options, Math.max(bytes - CUDA_CONTEXT_BYTES, 0))
      : planCpu(spec, { ...options, prefixCacheTokens: Number.POSITIVE_INFINITY }, format, bytes);
    return { ...sizes, tokens: scheduling.blockCount * scheduling.blockSize };
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    return { ...sizes, tokens: 0, refusal: error.message };
  }
}

type Change = Partial<SizedOptions>;

const SMALLER_WEIGHTS: Change[] = [{ quantize: "int8" }, { modelFormat: "awq" }];
const SMALLER_CACHE: Change[] = [{ quantPolicy: 8 }, { quantPolicy: 4 }];

const pairsOf = (firsts: Change[], seconds: Change[]) =>
  firsts.flatMap((first) => seconds.map((second) => ({ ...first, ...second })));

/** Changes after which a whole session fits, with the tokens that then do. Several are joined only where one won't do. */
export function remedies(spec: DecoderSpec, declared: FloatFormat, options: SizedOptions, memory: Memory) {
  const tokensWith = (change: Change) => {
    const changed = change.modelFormat ? asPacked(spec, "awq") : spec;
    const possible = changed && possibleRanks(changed).includes(change.tp ?? options.tp ?? 1);
    return possible ? fitOf(changed, declared, { ...options, ...change }, memory).tokens : 0;
  };
  const firstThatFits = (changes: Change[]) =>
    changes
      .map((change) => ({ change, tokens: tokensWith(change) }))
      .find(({ tokens }) => tokens >= options.sessionLen) ?? [];
  const moreCards = possibleRanks(spec)
    .filter((tp) => memory.onGpu && tp > (options.tp ?? 1) && tp <= MOST_SUGGESTED_RANKS)
    .map((tp) => ({ tp }));
  // The cache in 4 bits costs the most in quality, so it comes last.
  const bothSmaller = pairsOf(SMALLER_CACHE, SMALLER_WEIGHTS);
  const singles = [SMALLER_WEIGHTS, SMALLER_CACHE].flatMap(firstThatFits);
  const onTheseCards = singles.length > 0 ? singles : firstThatFits(bothSmaller);
  const found = [firstThatFits(moreCards), onTheseCards].flat();
  if (found.length > 0) return found;
  return [firstThatFits(pairsOf(moreCards, [...SMALLER_WEIGHTS, ...SMALLER_CACHE, ...bothSmaller]))].flat();
}
