import { randomGamma } from "d3-random";
import { seededRandom } from "../../random.ts";
import type { LoadShape } from "../record.ts";

type Rate = Extract<LoadShape, { kind: "rate" }>;

/** Keeps the gaps apart from the workload's own draws for the same seed. */
const SEED_OFFSET = 2 ** 49;

/** When a rate that moves evenly from `from` to `to` over `rampS`, and then stays, has let `count` requests go. */
function secondsUntil(count: number, from: number, to: number, rampS: number): number {
  if (from === to) return count / from;
  const inRamp = ((from + to) / 2) * rampS;
  if (count > inRamp) return rampS + (count - inRamp) / to;
  return (2 * count) / (from + Math.sqrt(from * from + (2 * (to - from) * count) / rampS));
}

/**
 * Gives the due time of each request, in milliseconds from the start; indices must not fall. It is the same for a seed
 * whichever indices are asked for. A ramp spans `durationMs`, or else `count` requests.
 */
export function arrivalTimes(rate: Rate, seed: number, count: number, durationMs?: number): (index: number) => number {
  const { perS, burstiness, rampToPerS = perS } = rate;
  const rampS = durationMs === undefined ? (2 * count) / (perS + rampToPerS) : durationMs / 1000;
  const gap =
    burstiness === null ? () => 1 : randomGamma.source(seededRandom(seed + SEED_OFFSET))(burstiness, 1 / burstiness);
  let reached = 0;
  let gaps = 0;
  return (index) => {
    for (; reached < index; reached++) gaps += gap();
    return 1000 * secondsUntil(gaps, perS, rampToPerS, rampS);
  };
}

export function describeRate({ perS, rampToPerS, burstiness }: Rate): string {
  const gaps = burstiness === null ? "constant" : burstiness === 1 ? "Poisson" : `gamma ${burstiness}`;
  return `${perS}${rampToPerS === undefined ? "" : ` to ${rampToPerS}`} requests/s (${gaps})`;
}
