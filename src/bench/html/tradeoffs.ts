// The two charts of a workload's settings: throughput against latency, and against each user's speed.
import { nameSetting, THROUGHPUT_UNITS } from "../overview/answer.ts";
import { findParetoFront } from "../overview/ranking.ts";
import { formatCell, listColumns, shownFindings } from "../overview/tables.ts";
import type { Overview, Setting, Workload } from "../overview/types.ts";
import { LATENCIES, LATENCY_LABELS } from "../report/latencies.ts";
import type { Slo } from "../report/slo.ts";
import { formatAmount } from "../words.ts";
import type { Scatter, ScatterLine, ScatterPoint, ScatterView } from "./browser/chart.ts";
import type { Content } from "./markup.ts";
import { isWide, scatterFigure, styleLine } from "./scatter.ts";

/** A longer name would cover other points, and the legend has it. */
const LONGEST_CALLOUT = 14;

interface Measure {
  label: string;
  isHigherBetter: boolean;
  read(setting: Setting): number | null | undefined;
}

/** A server has one colour and shape throughout the page. */
export function lineOf({ servers }: Overview, server: string): ScatterLine {
  return styleLine(
    server,
    servers.findIndex(({ name }) => name === server),
  );
}

function planView(
  name: string,
  { settings }: Workload,
  x: Measure,
  y: Measure,
  limit?: ScatterView["limit"],
): ScatterView {
  const values = settings.map((setting): ScatterView["values"][number] => {
    const [across, up] = [x.read(setting), y.read(setting)];
    return across && up ? [Number(across.toPrecision(5)), Number(up.toPrecision(5))] : null;
  });
  const gain = ({ read, isHigherBetter }: Measure, setting: Setting) =>
    (isHigherBetter ? 1 : -1) * (read(setting) ?? Number.NaN);
  const front = findParetoFront(
    settings,
    (each) => gain(y, each),
    (each) => -gain(x, each),
  );
  const along = (axis: 0 | 1) => values.flatMap((value) => value?.[axis] ?? []);
  const hasRivals = new Set(settings.map(({ server }) => server)).size > 1;
  return {
    name,
    x: { label: x.label, log: isWide([...along(0), limit?.at ?? []].flat()) },
    y: { label: y.label, log: !y.isHigherBetter && isWide(along(1)) },
    values,
    front: hasRivals ? front.map((setting) => settings.indexOf(setting)) : [],
    ...(limit && { limit }),
  };
}

function planChart(overview: Overview, workload: Workload, views: ScatterView[]): Scatter {
  const servers = [...new Set(workload.settings.map(({ server }) => server))];
  const columns = listColumns(overview, workload);
  const points = workload.settings.map((setting, place): ScatterPoint => {
    const { server, load, level, pattern, verdict, misses } = setting;
    const judgement = [verdict, ...shownFindings(setting), ...misses].join("; ");
    return {
      line: servers.indexOf(server),
      strand: pattern,
      label: level > 0 ? `${Number(level.toPrecision(3))}` : "",
      tip: [
        nameSetting(setting),
        ...columns.map((column) => `${column.heading}: ${formatCell(column, setting)}`),
        judgement,
      ].join("\n"),
      verdict,
      qualifies: misses.length === 0,
      ...(place === workload.best && {
        callout:
          servers.length > 1 && server.length <= LONGEST_CALLOUT ? `best: ${server} at ${load}` : `best: ${load}`,
      }),
    };
  });
  return { lines: servers.map((server) => lineOf(overview, server)), points, views };
}

function nameMisses({ objective }: Overview): string {
  return objective ? "misses the SLO" : "falls behind";
}

export function latencyChart(overview: Overview, workload: Workload): Content {
  const { objective } = overview;
  const { throughput } = workload;
  const own = objective?.percentile ?? "p99";
  const y: Measure = {
    label: THROUGHPUT_UNITS[throughput],
    isHigherBetter: true,
    read: (setting) => setting[throughput],
  };
  const views = [...new Set([workload.latency, ...LATENCIES])].flatMap((latency) =>
    [...new Set([own, "p50", "p99", "mean"] as const)].map((statistic) => {
      const name = `${LATENCY_LABELS[latency]} ${statistic}`;
      const limitMs = statistic === own ? objective?.slo[`${latency}Ms` as keyof Slo] : undefined;
      const x: Measure = {
        label: `${name} (ms)`,
        isHigherBetter: false,
        read: (setting) => setting.latenciesMs[latency]?.[statistic],
      };
      return planView(
        name,
        workload,
        x,
        y,
        limitMs ? { at: limitMs, label: `SLO ${formatAmount(limitMs, "ms")}` } : undefined,
      );
    }),
  );
  return scatterFigure("Throughput against latency", planChart(overview, workload, views), nameMisses(overview));
}

export function speedChart(overview: Overview, workload: Workload): Content {
  const x: Measure = {
    label: "output tokens/s per user",
    isHigherBetter: true,
    read: (setting) => setting.tokensPerSPerUser,
  };
  const measures: Measure[] = [
    { label: "output tokens/s per GPU", isHigherBetter: true, read: (setting) => setting.tokensPerSPerGpu },
    { label: "output tokens/s per server", isHigherBetter: true, read: (setting) => setting.outputTokensPerS },
    { label: "cost per million output tokens", isHigherBetter: false, read: (setting) => setting.costPerMillionTokens },
    { label: "joules per output token", isHigherBetter: false, read: (setting) => setting.joulesPerToken },
  ];
  // A view that lacks some servers says so, and does not come first.
  const isPartial = ({ read }: Measure) =>
    workload.settings.some((setting) => setting.outputTokensPerS && !read(setting));
  const views = measures
    .sort((a, b) => Number(isPartial(a)) - Number(isPartial(b)))
    .map((y) => planView(isPartial(y) ? `${y.label}, where known` : y.label, workload, x, y));
  return scatterFigure(
    "Throughput against each user's speed",
    planChart(overview, workload, views),
    nameMisses(overview),
  );
}
