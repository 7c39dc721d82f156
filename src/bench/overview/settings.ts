// From the repeats of one server at one load to its metrics, and whether it can be the answer.
import { isDeepStrictEqual } from "node:util";
import { mean } from "simple-statistics";
import { LATENCIES, type Latency } from "../report/latencies.ts";
import { worstVerdict } from "../report/report.ts";
import type { JsonResult } from "../saved/run-result.ts";
import { costPerMillion } from "../sweep/cost.ts";
import { listMisses } from "../sweep/point.ts";
import { PERCENTILES, type SloTarget } from "../sweep/types.ts";
import { listed } from "../words.ts";
import { groupByLoad, levelOf } from "./grouping.ts";
import type { OverviewRun, Server, Setting } from "./types.ts";

/** Null unless every run has the metric. */
function meanOf(results: JsonResult[], read: (result: JsonResult) => number | null | undefined): number | null {
  const values = results.map(read).filter((value) => typeof value === "number");
  return values.length === results.length ? mean(values) : null;
}

function meanLatency(results: JsonResult[], latency: Latency): Setting["latenciesMs"][Latency] {
  const means = PERCENTILES.map((name) => [name, meanOf(results, (result) => result[`${latency}Ms`]?.[name])]);
  return means.every(([, ms]) => ms !== null) ? Object.fromEntries(means) : null;
}

function listRepeatMisses(repeats: OverviewRun[], objective: SloTarget | null): string[] {
  const missed = repeats
    .map(({ result, misses = [], aboveCapacityUnder }) => {
      const own = listMisses(result, objective);
      if (own.length > 0) return own;
      return isDeepStrictEqual(aboveCapacityUnder, objective) ? ["above the capacity that its sweep found"] : misses;
    })
    .filter((misses) => misses.length > 0);
  const [first = []] = missed;
  if (repeats.length === 1 || missed.length === 0) return first;
  return [`${missed.length} of ${repeats.length} runs missed (in one, ${listed(first)})`];
}

function summarize(repeats: OverviewRun[], { pricePerHour, gpus }: Server) {
  const results = repeats.map(({ result }) => result);
  const outputTokensPerS = meanOf(results, (result) => result.outputTokensPerS || null);
  const pricedTokensPerS = outputTokensPerS ?? meanOf(results, (result) => result.totalTokensPerS || null);
  return {
    verdict: worstVerdict(results),
    findings: [...new Set(results.flatMap(({ findings }) => findings.map(({ code }) => code)))],
    completed: results.reduce((sum, { requests }) => sum + requests.completed, 0),
    rps: meanOf(results, ({ rps }) => rps),
    outputTokensPerS,
    agreement: meanOf(results, ({ verification }) => verification?.agreement?.share),
    tokensPerSPerUser: meanOf(results, ({ tpotMs }) => (tpotMs?.p50 ? 1000 / tpotMs.p50 : null)),
    tokensPerSPerGpu: gpus && outputTokensPerS ? outputTokensPerS / gpus : null,
    costPerMillionTokens: costPerMillion(pricePerHour, pricedTokensPerS),
    joulesPerToken: meanOf(results, ({ gpu }) =>
      outputTokensPerS ? gpu?.joulesPerOutputToken : gpu?.joulesPerTotalToken,
    ),
    latenciesMs: Object.fromEntries(
      LATENCIES.map((name) => [name, meanLatency(results, name)]),
    ) as Setting["latenciesMs"],
  };
}

/** `members` are the places in `runs` of one server's runs of one workload. */
export function listSettings(
  runs: OverviewRun[],
  members: number[],
  server: Server,
  objective: SloTarget | null,
): Setting[] {
  const measured = groupByLoad(members.map((at) => runs[at] as OverviewRun)).map((group) => {
    const places = group.runs.map((at) => members[at] as number);
    const repeats = places.map((at) => runs[at] as OverviewRun);
    const { run, requests } = (repeats[0] as OverviewRun).result;
    const setting: Setting = {
      server: server.name,
      load: group.name,
      pattern: run.load.kind,
      level: levelOf(run),
      runs: places,
      ...summarize(repeats, server),
      misses: listRepeatMisses(repeats, objective),
      isOnParetoFront: false,
    };
    return { setting, sent: requests.sent };
  });
  measured.sort(
    (a, b) =>
      a.setting.pattern.localeCompare(b.setting.pattern) || a.setting.level - b.setting.level || a.sent - b.sent,
  );

  // A short run can end before its queue has built, so a longer one that missed at no more load overrules it.
  const missed = measured.filter(({ setting }) => setting.misses.length > 0 && setting.verdict !== "invalid");
  for (const { setting, sent } of measured.filter((each) => each.setting.misses.length === 0)) {
    const longer = missed.find(
      (it) => it.setting.pattern === setting.pattern && it.setting.level <= setting.level && it.sent >= 2 * sent,
    );
    if (longer) setting.misses = [`a longer run missed, at ${longer.setting.load}`];
  }
  return measured.map(({ setting }) => setting);
}
