import { randomGamma } from "d3-random";
import { seededRandom } from "../../random.ts";
import type { Rate } from "../record.ts";

/** Keeps the arrival times independent of the workload's own random draws for the same seed. */
const SEED_OFFSET = 2 ** 49;
/** With more arrivals than this no scaling is needed: a Poisson process is within about 0.3% of its rate. */
const MOST_GAPS_SCALED = 100_000;

/**
 * The time by which `count` requests have been sent, when the rate ramps from `from` to `to` over `rampS` and then
 * stays.
 */
function secondsUntil(count: number, from: number, to: number, rampS: number): number {
  if (from === to) return count / from;
  const inRamp = ((from + to) / 2) * rampS;
  if (count > inRamp) return rampS + (count - inRamp) / to;
  return (2 * count) / (from + Math.sqrt(from * from + (2 * (to - from) * count) / rampS));
}

/** Gives the sum of the first `index` gaps, whose mean is 1; indices must not fall. */
function gapSums(burstiness: number | null, seed: number): (index: number) => number {
  if (burstiness === null) return (index) => index;
  const gap = randomGamma.source(seededRandom(seed + SEED_OFFSET))(burstiness, 1 / burstiness);
  let reached = 0;
  let sum = 0;
  return (index) => {
    for (; reached < index; reached++) sum += gap();
    return sum;
  };
}

/**
 * Gives the due time of each request, in milliseconds from the start; indices must not fall. It is the same for a seed
 * whichever indices are asked for. A ramp spans `durationMs`, or else `count` requests. Random gaps are scaled so
 * that the run as a whole has the rate asked for, which 32 Poisson arrivals would miss by 18% or so.
 */
export function arrivalTimes(rate: Rate, seed: number, count: number, durationMs?: number): (index: number) => number {
  const { perS, burstiness, rampToPerS = perS } = rate;
  const rampS = durationMs === undefined ? (2 * count) / (perS + rampToPerS) : durationMs / 1000;
  const gaps = Math.min(count - 1, Math.ceil(((perS + rampToPerS) / 2) * rampS));
  const drawn = burstiness !== null && gaps <= MOST_GAPS_SCALED ? gapSums(burstiness, seed)(gaps) : 0;
  const sumTo = gapSums(burstiness, seed);
  return (index) => {
    const sum = drawn > 0 ? gaps * (sumTo(index) / drawn) : sumTo(index);
    return 1000 * secondsUntil(sum, perS, rampToPerS, rampS);
  };
}
