import { computeMargin, independentNoise } from "../compare/change.ts";
import type { JsonResult } from "../saved/run-result.ts";
import type { Lead, Setting, Workload } from "./types.ts";

type Throughput = Workload["throughput"];

/** The chance that the true value lies beyond one end of a 95% interval. */
const RISK = 0.025;
/** Repeats made back to back don't show a machine's slower drift, so a lead must also be surely above this. */
export const DRIFT = 0.02;
const SAME_RATE_GAP = 0.05;

/** A suspect result may be too good to be true, and speed with wrong answers is worth least. */
export function rateDoubt({ verdict, findings }: Setting): number {
  return Number(verdict !== "valid") + Number(findings.includes("output-differs"));
}

/** Doubtful settings compete only where there is no better one. */
function keepMostTrusted(settings: Setting[]): Setting[] {
  const usable = settings.filter(({ verdict }) => verdict !== "invalid");
  const least = usable.reduce((doubt, setting) => Math.min(doubt, rateDoubt(setting)), Number.POSITIVE_INFINITY);
  return usable.filter((setting) => rateDoubt(setting) === least);
}

/** The settings that no other beats on both counts, by rising `cost`. */
export function findParetoFront(
  settings: Setting[],
  gain: (setting: Setting) => number | null | undefined,
  cost: (setting: Setting) => number | null | undefined,
): Setting[] {
  const measured = keepMostTrusted(settings)
    .map((setting) => ({ setting, gain: gain(setting) ?? Number.NaN, cost: cost(setting) ?? Number.NaN }))
    .filter((each) => Number.isFinite(each.gain + each.cost))
    .sort((a, b) => a.cost - b.cost || b.gain - a.gain);
  const front: typeof measured = [];
  for (const each of measured) if (each.gain > (front.at(-1)?.gain ?? Number.NEGATIVE_INFINITY)) front.push(each);
  return front.map(({ setting }) => setting);
}

/** Both kept up with one offered rate, so their throughputs differ only by when the last answer ended. */
function tookSameRate(one: Setting, other: Setting, throughput: Throughput): boolean {
  const gap = Math.abs(Math.log((one[throughput] as number) / (other[throughput] as number)));
  return (
    one.pattern !== "concurrency" &&
    one.load === other.load &&
    rateDoubt(one) === rateDoubt(other) &&
    gap < SAME_RATE_GAP
  );
}

/**
 * Those that can be the answer: the valid ones by falling throughput, and then the suspect ones. Of the leaders that
 * took one rate, the one with the least latency is first.
 */
export function rankSettings(
  settings: Setting[],
  throughput: Throughput,
  latencyOf: (setting: Setting) => number | undefined,
): Setting[] {
  const ranked = settings
    .filter((setting) => setting.misses.length === 0 && setting[throughput])
    .sort((a, b) => rateDoubt(a) - rateDoubt(b) || (b[throughput] as number) - (a[throughput] as number));
  const tied = ranked.filter((setting) => tookSameRate(setting, ranked[0] as Setting, throughput));
  return [...new Set([...tied.sort((a, b) => (latencyOf(a) ?? 0) - (latencyOf(b) ?? 0)), ...ranked])];
}

/** The best setting of another server, or with only one server, its next best load. */
export function findRunnerUp(ranked: Setting[], serverCount: number): Setting | undefined {
  const [best, ...others] = keepMostTrusted(ranked);
  return others.find(({ server, level }) => (serverCount > 1 ? server !== best?.server : level !== best?.level));
}

/** Welch's interval on the ratio of the means. With so few repeats, none is set aside as an outlier. */
export function judgeLead(
  best: Setting,
  runnerUp: Setting,
  throughput: Throughput,
  resultsOf: (setting: Setting) => JsonResult[],
): Lead {
  const ratio = (best[throughput] as number) / (runnerUp[throughput] as number);
  const share = ratio - 1;
  if (tookSameRate(best, runnerUp, throughput)) return { share, interval: null, kind: "same-rate" };
  const sides = [best, runnerUp].map((setting) =>
    resultsOf(setting).map((result) => Math.log(result[throughput] as number)),
  );
  if (sides.some(({ length }) => length < 2)) return { share, interval: null, kind: "noise-unknown" };
  const noise = independentNoise(...(sides as [number[], number[]]));
  const margin = noise ? computeMargin(noise.standardError, noise.degreesOfFreedom, RISK) : 0;
  const interval: Lead["interval"] = [ratio / Math.exp(margin) - 1, ratio * Math.exp(margin) - 1];
  return { share, interval, kind: interval[0] > DRIFT ? "clear" : "within-noise" };
}
