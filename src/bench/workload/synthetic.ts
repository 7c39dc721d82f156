import { InputError } from "../../errors.ts";
import { seededRandom, uniformAt } from "../../random.ts";
import type { Shape } from "../datasets/shape.ts";
import { counted, grouped } from "../words.ts";
import { fingerprintOf } from "./fingerprint.ts";
import type { WorkloadPlan } from "./plan.ts";
import { DEFAULT_COUNT, type WorkloadOptions } from "./types.ts";

function ordinaryTokenIds({ tokenizer, vocabSize = tokenizer?.vocabSize ?? 0 }: WorkloadOptions): Int32Array {
  const special = new Set(tokenizer?.specialTokenIds);
  const length = Math.min(vocabSize, tokenizer?.vocabSize ?? vocabSize);
  return Int32Array.from({ length }, (_, id) => id).filter((id) => !special.has(id));
}

/** A prompt opens with its index, written in tokens from the lowest digit, so prompts differ as early as they can. */
function promptAt(index: number, length: number, seed: number, vocabulary: Int32Array): Int32Array {
  const base = vocabulary.length;
  const random = seededRandom(Math.floor(uniformAt(seed, index) * 2 ** 32));
  return Int32Array.from({ length }, (_, position) => {
    const placeValue = base ** position;
    const draw =
      placeValue < 2 ** 32 ? Math.floor(index / placeValue) + uniformAt(seed, -1 - position) * base : random() * base;
    return vocabulary[Math.floor(draw) % base] as number;
  });
}

export interface SyntheticSource {
  kind: "synthetic";
  shape: Shape;
  seed: number;
  vocabulary: Int32Array;
}

export function syntheticRequests({ shape, seed, vocabulary }: SyntheticSource, index: number) {
  return { promptIds: promptAt(index, shape.inputTokens, seed, vocabulary), outputTokens: shape.outputTokens };
}

export function syntheticWorkload(shape: Shape, options: WorkloadOptions): WorkloadPlan {
  const { inputTokens, outputTokens } = shape;
  const { seed = 0, sessionLen = Infinity } = options;
  if (inputTokens + outputTokens > sessionLen) {
    throw new InputError(
      `${shape.name} needs ${grouped(inputTokens + outputTokens)} tokens a request, but the session length is ` +
        `${grouped(sessionLen)}. Shorten the shape, or raise --session-len if the model allows.`,
    );
  }
  const vocabulary = ordinaryTokenIds(options);
  const count = options.count ?? DEFAULT_COUNT;
  const repeatedPrompts = Math.max(0, count - vocabulary.length ** inputTokens);
  if (repeatedPrompts > 0 && !options.repeat) {
    throw new InputError(
      `${shape.name} has only ${counted(count - repeatedPrompts, "different prompt")}, and the run needs ` +
        `${grouped(count)}. Lower -n, lengthen the prompts, or add --repeat.`,
    );
  }
  const notices: string[] = [];
  if (options.maxPromptLen !== undefined) notices.push("--max-prompt-len has no effect on a random: shape.");
  if (options.maxTotalLen !== undefined) notices.push("--max-total-len has no effect on a random: shape.");
  if (options.shuffle === false) notices.push("--no-shuffle has no effect on a random: shape.");
  return {
    source: { kind: "synthetic", shape, seed, vocabulary },
    facts: {
      count,
      requestCount: count,
      multiTurn: false,
      timed: false,
      exactLengths: true,
      expectsCacheHits: false,
      fingerprint: fingerprintOf([`random ${inputTokens} ${outputTokens} ${count} ${seed}`, vocabulary]),
      repeatedPrompts,
      notices,
    },
  };
}
