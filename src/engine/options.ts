import { z } from "zod";
import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import type { PipelineOptions } from "./types.ts";

function wholeNumber(min: number, max = 2 ** 31 - 1) {
  return z.int(`a whole number from ${min} to ${max}`).min(min).max(max);
}

const optionsSchema = z
  .strictObject({
    backend: z.enum(["auto", "cpu", "cuda"], "auto, cpu or cuda"),
    threads: wholeNumber(1, 1024),
    tokenizer: z.string("a folder or a hub id").min(1),
    dummyWeights: z.boolean("true or false"),
    maxBatchSize: wholeNumber(1),
    sessionLen: wholeNumber(2),
    cacheMaxEntryCount: z.number("a share above 0 and at most 1").gt(0).max(1),
    cacheBlockSeqLen: z.int("a multiple of 16, at most 1024").min(16).max(1024).multipleOf(16),
    cacheBlocks: wholeNumber(1),
    prefixCacheTokens: wholeNumber(0),
    numTokensPerIter: wholeNumber(1),
    maxPrefillIters: wholeNumber(1),
    onProgress: z.custom((value) => typeof value === "function", "a function"),
  } satisfies Record<keyof PipelineOptions, z.ZodType>)
  .partial();

/** Names an option as both the library and the command line spell it. */
export function optionName(key: keyof PipelineOptions): string {
  return key === "onProgress" ? key : `${key} (--${key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)})`;
}

export function checkOptions(options: PipelineOptions): void {
  const issue = optionsSchema.safeParse(options, { reportInput: true }).error?.issues[0];
  if (issue?.code === "unrecognized_keys") {
    const known = Object.keys(optionsSchema.shape).join(", ");
    throw new InputError(`Unknown option ${issue.keys.join(", ")}. The options are ${known}.`);
  }
  if (issue) {
    const key = issue.path[0] as keyof PipelineOptions | undefined;
    const rule = key ? `${optionName(key)} must be ${issue.message}` : "The options must be an object";
    throw new InputError(`${rule}, not ${describeValue(issue.input)}.`);
  }
  if (options.backend === "cuda") {
    throw new InputError(`This version has no CUDA back end. Set ${optionName("backend")} to cpu or auto.`);
  }
  if (options.cacheBlocks !== undefined && options.cacheMaxEntryCount !== undefined) {
    throw new InputError(
      `${optionName("cacheBlocks")} and ${optionName("cacheMaxEntryCount")} both set the cache's size. Give one of them.`,
    );
  }
}
