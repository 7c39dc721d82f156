// The rows and columns that the terminal, the Markdown and the page share.
import { SLO_LATENCIES } from "../report/slo.ts";
import { describeSlo } from "../sweep/conclude.ts";
import { formatPrice } from "../sweep/cost.ts";
import { amount, counted, grouped, listed, type Row } from "../words.ts";
import { nameSetting } from "./answer.ts";
import type { Overview, Setting, Workload } from "./types.ts";

export interface Column {
  heading: string;
  read(setting: Setting): number | null | undefined;
  format?: (value: number) => string;
  /** The SLO's limit on it. */
  limit?: number | undefined;
}

export function describeGoal({ objective }: Overview): string {
  return objective ? `SLO: ${describeSlo(objective)}` : "No SLO, so latency does not count. Give one with --slo.";
}

/** A column that no setting has a value for is left out. */
export function listColumns({ objective }: Overview, { settings }: Workload): Column[] {
  const percentile = objective?.percentile ?? "p99";
  const isRepeated = settings.some(({ runs }) => runs.length > 1);
  const columns: Column[] = [
    { heading: "Runs", read: ({ runs }) => (isRepeated ? runs.length : null), format: grouped },
    { heading: "RPS", read: ({ rps }) => rps },
    { heading: "Tokens/s", read: ({ outputTokensPerS }) => outputTokensPerS },
    { heading: "Agreement %", read: ({ agreement }) => agreement && 100 * agreement },
    { heading: "Per user", read: ({ tokensPerSPerUser }) => tokensPerSPerUser },
    { heading: "Per GPU", read: ({ tokensPerSPerGpu }) => tokensPerSPerGpu },
    ...SLO_LATENCIES.map(
      (name): Column => ({
        heading: `${name.toUpperCase()} ${percentile} ms`,
        read: ({ latenciesMs }) => latenciesMs[name]?.[percentile],
        limit: objective?.slo[`${name}Ms`],
      }),
    ),
    { heading: "Cost/M tokens", read: ({ costPerMillionTokens }) => costPerMillionTokens, format: formatPrice },
    { heading: "J/token", read: ({ joulesPerToken }) => joulesPerToken },
  ];
  return columns.filter(({ read }) => settings.some((setting) => typeof read(setting) === "number"));
}

export function formatCell({ read, format = amount }: Column, setting: Setting): string {
  const value = read(setting);
  return typeof value === "number" ? format(value) : "-";
}

export function isOverLimit({ read, limit = Number.POSITIVE_INFINITY }: Column, setting: Setting): boolean {
  return (read(setting) ?? 0) > limit;
}

/** What a row's metrics don't say. A miss that they do show is not spelt out again. */
export function listRemarks(setting: Setting, workload: Workload, columns: Column[]): string[] {
  const isPlain = setting.verdict !== "invalid" && columns.some((column) => isOverLimit(column, setting));
  return [
    workload.settings.indexOf(setting) === workload.best && "best",
    ...(isPlain ? ["misses the SLO"] : setting.misses),
    setting.isOnParetoFront && "Pareto front",
    ...shownFindings(setting),
  ].filter((remark) => remark !== false);
}

/** Too few samples is said of the best setting alone, or it would be on every row. */
export function shownFindings({ findings }: Setting): string[] {
  return findings.filter((code) => code !== "few-samples");
}

/** A header, and a row for each of `settings`. The first two columns and the last hold words. */
export function settingRows(overview: Overview, workload: Workload, settings: Setting[]): string[][] {
  const columns = listColumns(overview, workload);
  return [
    ["Server", "Load", ...columns.map(({ heading }) => heading), "Verdict"],
    ...settings.map((each) => [
      each.server,
      each.load,
      ...columns.map((column) => formatCell(column, each)),
      [each.verdict, ...listRemarks(each, workload, columns)].join("; "),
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
      [...facts, gpus && counted(gpus, "GPU"), pricePerHour && `${pricePerHour} an hour`].filter(Boolean).join(", "),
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

/** This comes before the answer, which leaves those runs out. */
export function describeFailures({ failures }: Overview): string | undefined {
  if (failures.length === 0) return undefined;
  const servers = listed([...new Set(failures.map(({ server }) => server))]);
  return `${grouped(failures.length)} of the planned runs gave no result, on ${servers}.`;
}

/** Each finding once, in the words of the last run that had it. */
function findingRows({ workloads, runs }: Overview): Row[] {
  const all = workloads
    .flatMap(({ settings }) => settings)
    .flatMap((setting) =>
      setting.runs
        .flatMap((at) => runs[at]?.findings ?? [])
        .flatMap((finding) => (shownFindings(setting).includes(finding.code) ? { ...finding, setting } : [])),
    );
  return [...new Map(all.map((finding) => [finding.code, finding])).values()].map(({ code, message, setting }) => {
    const others = new Set(all.flatMap((other) => (other.code === code ? other.setting.server : [])));
    others.delete(setting.server);
    return [code, `${nameSetting(setting)}: ${message}${others.size > 0 ? `\nAlso on ${listed([...others])}.` : ""}`];
  });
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
