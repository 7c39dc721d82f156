import type { Config } from "../config.ts";

const HEAD_SIZE_STEP = 16;
const LARGEST_HEAD_SIZE = 256;
/** Far above any model's. Planning makes an entry for each, so a damaged count could use up the memory. */
const MOST_PARTS = 4096;

/** Refuses, under the name of the `key` that it came from, a head size that the kernels lack. */
export function checkHeadSize(config: Config, key: string, headSize: number): number {
  if (headSize % HEAD_SIZE_STEP !== 0 || headSize > LARGEST_HEAD_SIZE) {
    const supported = `multiples of ${HEAD_SIZE_STEP} up to ${LARGEST_HEAD_SIZE}`;
    throw config.refusal(key, `that gives a head size of ${headSize}, and only ${supported} are supported`);
  }
  return headSize;
}

export function readCount(
  config: Config,
  key: string,
  parts: "layers" | "heads" | "experts",
  fallback?: number,
): number {
  const count = config.size(key, fallback);
  if (count > MOST_PARTS) throw config.refusal(key, `at most ${MOST_PARTS} ${parts} are supported`);
  return count;
}
