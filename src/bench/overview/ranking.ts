// Which of a workload's settings are best, and by how much.
import { independentChange, judgeChange } from "../compare/change.ts";
import type { JsonResult } from "../saved/run-result.ts";
import type { Lead, Setting, Workload } from "./types.ts";

type Throughput = Workload["throughput"];

/** A suspect figure may be too good to be true, so suspect settings compete only where there is no valid one. */
function keepMostTrusted(settings: Setting[]): Setting[] {
  const valid = settings.filter(({ verdict }) => verdict === "valid");
  return valid.length > 0 ? valid : settings.filter(({ verdict }) => verdict === "suspect");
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

/** Those that can be the answer: the valid ones by falling throughput, and then the suspect ones. */
export function rankSettings(settings: Setting[], throughput: Throughput): Setting[] {
  const isDoubted = ({ verdict }: Setting) => Number(verdict !== "valid");
  return settings
    .filter((setting) => setting.misses.length === 0 && setting[throughput])
    .sort((a, b) => isDoubted(a) - isDoubted(b) || (b[throughput] as number) - (a[throughput] as number));
}

/** The best setting of another server, or with only one server, its next best load. */
export function findRunnerUp(ranked: Setting[], serverCount: number): Setting | undefined {
  const [best, ...others] = keepMostTrusted(ranked);
  return others.find(({ server, level }) => (serverCount > 1 ? server !== best?.server : level !== best?.level));
}

export function judgeLead(best: JsonResult[], runnerUp: JsonResult[], throughput: Throughput): Lead {
  const read = (results: JsonResult[]) => results.map((result) => result[throughput] as number);
  const gate = { threshold: 0, higherIsBetter: true, metricCount: 1 };
  const { change: share, interval } = judgeChange(independentChange(read(runnerUp), read(best)), gate);
  const [one, other] = [best[0]?.run.load, runnerUp[0]?.run.load];
  if (one?.kind !== "concurrency" && JSON.stringify(one) === JSON.stringify(other))
    return { share, interval: null, kind: "same-rate" };
  if (!interval || best.length < 2 || runnerUp.length < 2) return { share, interval: null, kind: "noise-unknown" };
  return { share, interval, kind: interval[0] > 0 ? "clear" : "within-noise" };
}
