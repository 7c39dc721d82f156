// The rows and columns that the terminal, the Markdown and the page share.
import { LATENCY_LABELS } from "../report/latencies.ts";
import { describeSlo } from "../sweep/conclude.ts";
import { formatPrice } from "../sweep/cost.ts";
import { amount, grouped, listed, type Row } from "../words.ts";
import type { Overview, Setting, Workload } from "./types.ts";

export interface Column {
  heading: string;
  cell(setting: Setting): string;
}

export function describeGoal({ objective }: Overview): string {
  return objective ? `SLO: ${describeSlo(objective)}` : "No SLO, so latency does not count. Give one with --slo.";
}

/** A column that no setting has a figure for is left out. */
export function listColumns({ objective }: Overview, { settings }: Workload): Column[] {
  const percentile = objective?.percentile ?? "p99";
  const figures: [
    heading: string,
    read: (setting: Setting) => number | null | undefined,
    format?: typeof formatPrice,
  ][] = [
    ["RPS", ({ rps }) => rps],
    ["Tokens/s", ({ outputTokensPerS }) => outputTokensPerS],
    ["Per user", ({ tokensPerSPerUser }) => tokensPerSPerUser],
    ["Per GPU", ({ tokensPerSPerGpu }) => tokensPerSPerGpu],
    ...(["ttft", "tpot", "e2e"] as const).map((name): (typeof figures)[number] => [
      `${name === "e2e" ? "E2E" : LATENCY_LABELS[name]} ${percentile} ms`,
      ({ latenciesMs }) => latenciesMs[name]?.[percentile],
    ]),
    ["Cost/M tokens", ({ costPerMillionTokens }) => costPerMillionTokens, formatPrice],
    ["J/token", ({ joulesPerToken }) => joulesPerToken],
  ];
  const isRepeated = settings.some(({ runs }) => runs.length > 1);
  return [
    ...(isRepeated ? [{ heading: "Runs", cell: ({ runs }: Setting) => grouped(runs.length) }] : []),
    ...figures
      .filter(([, read]) => settings.some((setting) => typeof read(setting) === "number"))
      .map(
        ([heading, read, format = amount]): Column => ({
          heading,
          cell(setting) {
            const value = read(setting);
            return typeof value === "number" ? format(value) : "-";
          },
        }),
      ),
  ];
}

/** Too few samples is said of the best setting alone, or it would be on every row. */
export function shownFindings({ findings }: Setting): string[] {
  return findings.filter((code) => code !== "few-samples");
}

function describeOutcome(setting: Setting, workload: Workload): string {
  const findings = shownFindings(setting);
  return [
    setting.verdict + (findings.length > 0 ? ` (${findings.join(", ")})` : ""),
    workload.settings.indexOf(setting) === workload.best && "best",
    setting.isOnParetoFront && "Pareto front",
    ...setting.misses,
  ]
    .filter(Boolean)
    .join("; ");
}

/** A header, and a row for each of `settings`. The first two columns and the last hold words. */
export function settingRows(overview: Overview, workload: Workload, settings: Setting[]): string[][] {
  const columns = listColumns(overview, workload);
  return [
    ["Server", "Load", ...columns.map(({ heading }) => heading), "Verdict"],
    ...settings.map((each) => [
      each.server,
      each.load,
      ...columns.map(({ cell }) => cell(each)),
      describeOutcome(each, workload),
    ]),
  ];
}

export function bestOfEachServer({ ranking, settings }: Workload): Setting[] {
  return ranking.map((at) => settings[at] as Setting);
}

/** The servers that ran the workload, and have no setting that qualifies. */
export function unrankedServers(workload: Workload): string[] {
  const ranked = new Set(bestOfEachServer(workload).map(({ server }) => server));
  return [...new Set(workload.settings.map(({ server }) => server))].filter((server) => !ranked.has(server));
}

export function describeUnranked(workload: Workload): string | undefined {
  const servers = unrankedServers(workload);
  return servers.length > 0 && workload.best !== null ? `No load qualifies on ${listed(servers)}.` : undefined;
}

function serverRows({ servers }: Overview): Row[] {
  return servers.map(({ name, url = "in this process", software, version, model, gpus, pricePerHour }) => {
    const facts = [url, [software, version].filter(Boolean).join(" "), model];
    return [
      name,
      [...facts, gpus && `${gpus} GPU${gpus > 1 ? "s" : ""}`, pricePerHour && `${pricePerHour} an hour`]
        .filter(Boolean)
        .join(", "),
    ];
  });
}

/** A server that did not start fails all of its runs for one reason, which is given once. */
function failureRows({ failures }: Overview): Row[] {
  const groups = new Map<string, typeof failures>();
  for (const failure of failures) {
    const key = JSON.stringify([failure.server, failure.reason]);
    groups.set(key, [...(groups.get(key) ?? []), failure]);
  }
  return [...groups.values()].map((group) => {
    const { server, workload, load, reason } = group[0] as (typeof failures)[number];
    return [server, `${group.length > 1 ? `${grouped(group.length)} runs` : `${workload}, ${load}`}: ${reason}`];
  });
}

function comparisonRows({ comparisons }: Overview): Row[] {
  return comparisons.map(({ baseline, candidate, summary }) => [
    `${candidate.name} against ${baseline?.name ?? "its limits"}`,
    summary,
  ]);
}

/** What failed to run comes first, since the answer leaves it out. */
export function describeFailures({ failures }: Overview): string | undefined {
  if (failures.length === 0) return undefined;
  const servers = listed([...new Set(failures.map(({ server }) => server))]);
  return `${grouped(failures.length)} of the planned runs gave no result, on ${servers}.`;
}

/** Each finding once for each server, in the words of its last run that had it. */
function findingRows({ workloads, runs }: Overview): Row[] {
  const rows = new Map<string, Row>();
  for (const setting of workloads.flatMap(({ settings }) => settings)) {
    const shown = shownFindings(setting);
    const findings = setting.runs.flatMap((at) => runs[at]?.findings ?? []).filter(({ code }) => shown.includes(code));
    for (const { code, message } of findings) {
      const name = `${setting.server}: ${code}`;
      rows.set(name, [name, `At ${setting.load}: ${message}`]);
    }
  }
  return [...rows.values()];
}

export function listAppendices(overview: Overview): [title: string, rows: Row[]][] {
  const all: [string, Row[]][] = [
    ["Runs that gave no result", failureRows(overview)],
    ["Comparisons", comparisonRows(overview)],
    ["Findings", findingRows(overview)],
    ["Servers", serverRows(overview)],
  ];
  return all.filter(([, rows]) => rows.length > 0);
}
