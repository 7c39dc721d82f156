// A workload's answer in words, and what could make it wrong.

import { type Finding, makesSuspect } from "../report/findings/findings.ts";
import { LATENCY_LABELS } from "../report/latencies.ts";
import { SAMPLES_NEEDED } from "../report/samples.ts";
import { SLO_LATENCIES } from "../report/slo.ts";
import type { JsonResult } from "../saved/run-result.ts";
import { describeSlo } from "../sweep/conclude.ts";
import { formatPrice } from "../sweep/cost.ts";
import type { SloTarget } from "../sweep/types.ts";
import { amount, counted, listed, percent } from "../words.ts";
import { DRIFT, rateDoubt } from "./ranking.ts";
import type { Lead, Setting, Workload } from "./types.ts";

export const THROUGHPUT_UNITS = { outputTokensPerS: "output tokens/s", rps: "requests/s" };

/** Servers whose requests differ in length by more than this ratio did different work. */
const UNEQUAL_WORK = 1.1;
const SMALL_GAP = 0.05;
/** A latency within this ratio of its limit could fall on either side of it in another run. */
const NARROW_MISS = 1.1;
/** Loads that are further apart than this ratio leave room for a better one between them. */
const WIDE_STEP = 1.3;

export interface Ranking {
  settings: Setting[];
  /** Those that can be the answer, the best first. */
  ranked: Setting[];
  runnerUp: Setting | undefined;
  lead: Lead | null;
  throughput: Workload["throughput"];
  latency: Workload["latency"];
  objective: SloTarget | null;
  resultsOf(setting: Setting): JsonResult[];
}

export function nameSetting({ server, load }: Setting): string {
  return `${server} at ${load}`;
}

function describeThroughput(setting: Setting, throughput: Workload["throughput"]): string {
  return `${amount(setting[throughput])} ${THROUGHPUT_UNITS[throughput]}`;
}

function describeDoubt({ findings }: Setting): string {
  const codes = findings.filter((code) => makesSuspect({ code } as Finding));
  return `suspect (${codes.join(", ") || "interrupted"})`;
}

export function describeAnswer(ranking: Ranking): string {
  const {
    settings,
    ranked: [best],
    runnerUp,
    lead,
    throughput,
    objective,
  } = ranking;
  if (!best) {
    const isAllInvalid = settings.every(({ verdict }) => verdict === "invalid");
    if (isAllInvalid) return "There is no answer: every run is invalid.";
    return objective ? `No setting keeps ${describeSlo(objective)}.` : "No setting kept up with its load.";
  }
  const among = best.verdict === "valid" && describePassedOver(ranking) ? " among valid runs" : "";
  const goal = (objective ? " within the SLO" : "") + among;
  const figure = describeThroughput(best, throughput);
  const doubt = best.verdict === "valid" ? "" : `, but no valid run confirms it: it is ${describeDoubt(best)}`;
  if (runnerUp && lead?.kind === "same-rate")
    return `${best.server} and ${runnerUp.server} tie${goal}: both took ${best.load}, about ${figure}${doubt}.`;
  if (runnerUp && lead?.kind === "within-noise")
    return `${nameSetting(best)} and ${nameSetting(runnerUp)} tie for the most throughput${goal}, about ${figure}${doubt}.`;
  return `${nameSetting(best)} has the most throughput${goal}: ${figure}${doubt}.`;
}

function describeLead({ ranked: [best], runnerUp, lead, settings, latency, objective }: Ranking): string | undefined {
  if (!best) return undefined;
  if (!runnerUp || !lead)
    return settings.some(({ server }) => server !== best.server)
      ? "No other server has a valid run that qualifies."
      : undefined;
  const gap = `${percent(lead.share)} ahead of ${nameSetting(runnerUp)}`;
  const repeats =
    best.runs.length === runnerUp.runs.length
      ? `${best.runs.length} runs each`
      : `${best.runs.length} and ${runnerUp.runs.length} runs`;
  const interval = `95% interval ${lead.interval?.map(percent).join(" to ")}, from ${repeats}`;
  const once = listed([best, runnerUp].flatMap((each) => (each.runs.length === 1 ? each.server : [])));
  const unrepeated = best.runs.length === runnerUp.runs.length ? "Each" : once;
  const percentile = objective?.percentile ?? "p99";
  const [ours, theirs] = [best, runnerUp].map(({ latenciesMs }) => amount(latenciesMs[latency]?.[percentile]));
  const drift = (lead.interval?.[0] ?? 0) > 0 ? ` A machine can drift by ${100 * DRIFT}% between them.` : "";
  const caution = lead.share < SMALL_GAP ? ", and may well be larger than this gap" : "";
  return {
    clear: `It is ${gap}, which is more than noise (${interval}).`,
    "within-noise": `The best two are within noise: the first is ${gap} (${interval}).${drift}`,
    "noise-unknown": `It is ${gap}. ${unrepeated} ran only once, so the noise is not known${caution}. Repeat the runs to tell.`,
    "same-rate": `${LATENCY_LABELS[latency]} ${percentile} is ${ours} ms on ${best.server}, and ${theirs} ms on ${runnerUp.server}. Offer a higher rate to see which can take more.`,
  }[lead.kind];
}

/** The largest ratio of a latency to its limit. */
function measureExcess({ latenciesMs }: Setting, { slo, percentile }: SloTarget): number {
  const ratios = SLO_LATENCIES.map((name) => {
    const limitMs = slo[`${name}Ms`];
    return limitMs ? (latenciesMs[name]?.[percentile] ?? Number.MAX_VALUE) / limitMs : 0;
  });
  return Math.max(...ratios);
}

function describeNearest({ ranked, settings, objective }: Ranking): string | undefined {
  if (ranked.length > 0 || !objective) return undefined;
  const [nearest] = settings
    .filter(({ verdict }) => verdict !== "invalid")
    .sort((a, b) => measureExcess(a, objective) - measureExcess(b, objective));
  return nearest && `The nearest is ${nameSetting(nearest)}: ${listed(nearest.misses)}.`;
}

/** The settings with more throughput than the best, the most first. */
function listFaster({ ranked: [best], settings, throughput }: Ranking): Setting[] {
  const read = (setting: Setting) => setting[throughput] ?? 0;
  return settings.filter((setting) => best && read(setting) > read(best)).sort((a, b) => read(b) - read(a));
}

function describePassedOver(ranking: Ranking): string | undefined {
  const { objective, throughput } = ranking;
  const doubted = listFaster(ranking).find((setting) =>
    setting.verdict === "invalid"
      ? !objective || measureExcess(setting, objective) <= 1
      : setting.verdict === "suspect" && setting.misses.length === 0 && ranking.ranked[0]?.verdict === "valid",
  );
  if (!doubted) return undefined;
  const why = doubted.verdict === "invalid" ? `invalid, as ${doubted.misses[0]}` : describeDoubt(doubted);
  return `${nameSetting(doubted)} measured more, ${describeThroughput(doubted, throughput)}, but does not count: it is ${why}.`;
}

/** Another server may have lost only by a narrow miss, or because the loads that were tried lie far apart. */
function describeChallenger(ranking: Ranking): string | undefined {
  const { ranked, objective, throughput } = ranking;
  if (!objective) return undefined;
  const rivals = listFaster(ranking).filter(
    ({ server, verdict, misses }) => server !== ranked[0]?.server && verdict === "valid" && misses.length > 0,
  );
  const narrow = rivals.find((rival) => measureExcess(rival, objective) < NARROW_MISS);
  if (narrow)
    return `${nameSetting(narrow)} gave ${describeThroughput(narrow, throughput)}, and only just lost: ${listed(narrow.misses)}.`;
  for (const rival of rivals) {
    const below = ranking.settings[ranking.settings.indexOf(rival) - 1];
    if (below?.server !== rival.server || below.pattern !== rival.pattern || !ranked.includes(below)) continue;
    if (rival.level > WIDE_STEP * below.level)
      return `${rival.server} could still win between ${below.load} and ${rival.load}, where no load was tried.`;
  }
  return undefined;
}

/** Where servers differ in price or size, the fastest need not be the best value. */
function describeValue({ ranked }: Ranking): string[] {
  const [best] = ranked;
  const peers = ranked.filter((setting) => best && rateDoubt(setting) === rateDoubt(best));
  // A small gap may come from the noise in throughput alone, so the best setting keeps the title then.
  function findLeader(score: (setting: Setting) => number): Setting | undefined {
    const [leader] = peers.filter(score).sort((a, b) => score(b) - score(a));
    return best && leader && score(leader) <= (1 + SMALL_GAP) * score(best) ? best : leader;
  }
  const cheapest = findLeader(({ costPerMillionTokens: cost }) => (cost ? 1 / cost : 0));
  const densest = findLeader(({ tokensPerSPerGpu }) => tokensPerSPerGpu ?? 0);
  const cost = `${formatPrice(cheapest?.costPerMillionTokens ?? 0)} per million ${cheapest?.outputTokensPerS ? "output" : "input"} tokens`;
  return [
    cheapest &&
      (cheapest === best
        ? `${nameSetting(best)} costs ${cost}.`
        : `The cheapest is ${nameSetting(cheapest)}, at ${cost}.`),
    densest &&
      densest !== best &&
      `The most for each GPU is from ${nameSetting(densest)}: ${amount(densest.tokensPerSPerGpu)} output tokens/s.`,
  ].filter((note) => typeof note === "string");
}

function describeLimits({ ranked: [best], settings, objective, resultsOf }: Ranking): string[] {
  if (!best) return [];
  const own = settings.filter(({ server }) => server === best.server);
  const fewest = Math.min(...resultsOf(best).map(({ requests }) => requests.completed));
  const needed = (objective && SAMPLES_NEEDED[objective.percentile]) ?? 0;
  return [
    own.length > 1 &&
      own.every(({ pattern, level }) => pattern !== best.pattern || level <= best.level) &&
      `No higher load was tried on ${best.server}, so it may take more.`,
    fewest < needed &&
      `Its ${objective?.percentile} rests on ${counted(fewest, "request")}, and needs ${needed}. Confirm it with a longer run.`,
  ].filter((note) => note !== false);
}

/** Settings alone don't show that a file has changed, or that one server cuts prompts or answers short. */
function describeUnequalWork({ settings, resultsOf }: Ranking): string[] {
  const runs = settings
    .filter(({ verdict }) => verdict !== "invalid")
    .flatMap((setting) => resultsOf(setting).map((result) => ({ server: setting.server, result })));
  const servers = [...new Set(runs.map(({ server }) => server))];
  const lengths = (["input", "output"] as const).flatMap((side) => {
    const means = servers.map((server) => {
      const own = runs.filter((run) => run.server === server).map(({ result }) => result);
      const total = (read: (result: JsonResult) => number) => own.reduce((sum, result) => sum + read(result), 0);
      return { server, tokens: total(({ tokens }) => tokens[side]) / total(({ requests }) => requests.completed) };
    });
    const [least, most] = [means.sort((a, b) => a.tokens - b.tokens)[0], means.at(-1)];
    if (!least || !most || most.tokens <= UNEQUAL_WORK * least.tokens) return [];
    return `The servers did unequal work: a request had ${amount(most.tokens)} ${side} tokens on ${most.server}, and ${amount(least.tokens)} on ${least.server}.`;
  });
  const draws = new Map<string, (typeof runs)[number]>();
  for (const run of runs) {
    const { numPrompts, durationS, seed, tokenizer } = run.result.settings;
    const key = JSON.stringify([numPrompts, durationS, seed, tokenizer]);
    const first = draws.get(key) ?? run;
    draws.set(key, first);
    if (first.result.run.workload === run.result.run.workload) continue;
    const where = listed([...new Set([first.server, run.server])]);
    return [
      ...lengths,
      `Runs on ${where} drew different prompts with the same settings, as when the dataset has changed.`,
    ];
  }
  return lengths;
}

export function listNotes(ranking: Ranking): string[] {
  return [
    describeLead,
    describeNearest,
    describePassedOver,
    describeChallenger,
    describeValue,
    describeLimits,
    describeUnequalWork,
  ].flatMap((describe) => describe(ranking) ?? []);
}
