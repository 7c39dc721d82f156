// Sets any runs side by side, and answers which settings are best under an SLO.

import { identifyServer } from "../report/labels.ts";
import type { Latency } from "../report/latencies.ts";
import { worstVerdict } from "../report/report.ts";
import { SLO_LATENCIES } from "../report/slo.ts";
import type { RunGroup } from "../saved/run-groups.ts";
import type { SloTarget } from "../sweep/types.ts";
import { counted, listed } from "../words.ts";
import { describeAnswer, listNotes, type Ranking } from "./answer.ts";
import { groupByServer, groupByWorkload } from "./grouping.ts";
import { findParetoFront, findRunnerUp, judgeLead, rankSettings } from "./ranking.ts";
import { listSettings } from "./settings.ts";
import type { Overview, OverviewOptions, OverviewRun, Server, Setting, Workload } from "./types.ts";

const LONGEST_TITLE = 60;

type ServerRuns = [server: Server, runs: Set<number>];

/** The one SLO among `objectives`, if there is just one. */
export function findSharedObjective(objectives: SloTarget[]): SloTarget | undefined {
  const spell = ({ slo, percentile }: SloTarget) => [slo.ttftMs, slo.tpotMs, slo.e2eMs, percentile].join();
  return new Set(objectives.map(spell)).size === 1 ? objectives[0] : undefined;
}

function describeServer(runs: OverviewRun[], { name, runs: members }: RunGroup): ServerRuns {
  const own = members.map((at) => runs[at] as OverviewRun);
  const { label: _, ...identity } = identifyServer((own.at(-1) as OverviewRun).result.settings);
  const pricePerHour = own.findLast((run) => run.pricePerHour)?.pricePerHour;
  const gpus = own.findLast((run) => run.gpus)?.gpus ?? own.findLast(({ result }) => result.gpu)?.result.gpu?.count;
  return [{ name, ...identity, pricePerHour, gpus }, new Set(members)];
}

/** The limit that the most settings break is the one that decides the answer. */
function chooseLatency(settings: Setting[], objective: SloTarget | null): Latency {
  const limited = SLO_LATENCIES.flatMap((name) => {
    const limitMs = objective?.slo[`${name}Ms`];
    const measured = settings.flatMap(({ latenciesMs }) => latenciesMs[name]?.[objective?.percentile ?? "p99"] ?? []);
    return limitMs && measured.length > 0 ? { name, broken: measured.filter((ms) => ms > limitMs).length } : [];
  });
  return limited.sort((a, b) => b.broken - a.broken)[0]?.name ?? "e2e";
}

function judgeWorkload(
  runs: OverviewRun[],
  group: RunGroup,
  servers: ServerRuns[],
  objective: SloTarget | null,
): Workload {
  const byServer = servers
    .map(([server, own]) =>
      listSettings(
        runs,
        group.runs.filter((at) => own.has(at)),
        server,
        objective,
      ),
    )
    .filter((settings) => settings.length > 0);
  const settings = byServer.flat();
  const hasTokens = settings.every(({ rps, outputTokensPerS }) => rps === null || outputTokensPerS !== null);
  const throughput = hasTokens ? "outputTokensPerS" : "rps";
  const latency = chooseLatency(settings, objective);
  const latencyOf = ({ latenciesMs }: Setting) => latenciesMs[latency]?.[objective?.percentile ?? "p99"];
  for (const setting of findParetoFront(settings, (each) => each[throughput], latencyOf))
    setting.isOnParetoFront = true;

  const resultsOf = (setting: Setting) => setting.runs.map((at) => (runs[at] as OverviewRun).result);
  const ranked = rankSettings(settings, throughput, latencyOf);
  const [best] = ranked;
  const runnerUp = findRunnerUp(ranked, byServer.length);
  const lead = best && runnerUp ? judgeLead(best, runnerUp, throughput, resultsOf) : null;
  const ranking: Ranking = { settings, ranked, runnerUp, lead, throughput, latency, objective, resultsOf };
  const bestOfEach = ranked.filter((setting) => setting === ranked.find(({ server }) => server === setting.server));
  return {
    name: group.name,
    answer: describeAnswer(ranking),
    notes: listNotes(ranking),
    throughput,
    latency,
    best: best ? settings.indexOf(best) : null,
    runnerUp: runnerUp ? settings.indexOf(runnerUp) : null,
    lead,
    ranking: bestOfEach.map((setting) => settings.indexOf(setting)),
    settings,
  };
}

function nameOverview(servers: string[]): string {
  const names = listed(servers);
  return names.length > 0 && names.length <= LONGEST_TITLE
    ? names
    : `${counted(servers.length, "server")} side by side`;
}

/** Servers and workloads keep the order of their first runs. */
export function buildOverview(runs: OverviewRun[], options: OverviewOptions = {}): Overview {
  const { failures = [], comparisons = [] } = options;
  const results = runs.map(({ result }) => result);
  const ownSlos = results.flatMap(({ goodput }): SloTarget[] =>
    goodput ? [{ slo: goodput.slo, percentile: "p99" }] : [],
  );
  const objective = options.objective ?? findSharedObjective(ownSlos) ?? null;
  const workloads = groupByWorkload(runs);
  const servers = groupByServer(runs, workloads).map((group) => describeServer(runs, group));
  const names = new Set([...servers.map(([{ name }]) => name), ...failures.map(({ server }) => server)]);
  return {
    schema: 1,
    kind: "side-by-side",
    title: options.title ?? nameOverview([...names]),
    verdict: failures.length > 0 ? "invalid" : worstVerdict(results),
    objective,
    servers: servers.map(([server]) => server),
    workloads: workloads.map((group) => judgeWorkload(runs, group, servers, objective)),
    failures,
    comparisons: comparisons.map(({ baseline, candidate, decision, summary }) => ({
      baseline,
      candidate,
      decision,
      summary,
    })),
    runs: runs.map(({ result, ...given }) => ({ ...result, given })),
  };
}
