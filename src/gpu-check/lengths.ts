import { seededRandom } from "../random.ts";

export interface Lengths {
  prompt: number;
  output: number;
}

/**
 * Quantiles of 2,011 English first exchanges from ShareGPT (OpenPPL/ppl.llm.serving, `tools/samples_2048.json`), in
 * SmolLM2's tokens, after `throughput`'s length filter. Their means are 103 and 307, and they correlate by 0.13.
 */
const SHARES = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.995, 1];
const PROMPTS = [4, 9, 12, 15, 20, 28, 44, 72, 138, 210, 318, 530, 690, 870, 950];
const OUTPUTS = [4, 58, 111, 169, 225, 275, 326, 377, 462, 528, 621, 768, 857, 952, 1090];

function lengthAt(quantiles: number[], share: number): number {
  const above = SHARES.findIndex((knot) => knot > share);
  const [from = 0, to = 1] = SHARES.slice(above - 1);
  const [low = 0, high = 0] = quantiles.slice(above - 1);
  return Math.round(low + ((high - low) * (share - from)) / (to - from));
}

/** One length from each of `count` equal slices of the distribution, shuffled, so the mean is not left to chance. */
function draw(quantiles: number[], count: number, random: () => number): number[] {
  return Array.from({ length: count }, (_, slice) => ({
    length: lengthAt(quantiles, (slice + 0.5) / count),
    place: random(),
  }))
    .sort((a, b) => a.place - b.place)
    .map(({ length }) => length);
}

export function shareGptLengths(count: number): Lengths[] {
  const random = seededRandom(0);
  const outputs = draw(OUTPUTS, count, random);
  return draw(PROMPTS, count, random).map((prompt, index) => ({ prompt, output: outputs[index] as number }));
}
