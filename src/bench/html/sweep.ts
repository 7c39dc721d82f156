import { arrivalNoun } from "../load-words.ts";
import { mergeChecksNotMade, type Report, worstVerdict } from "../report/report.ts";
import { FASTGEN_SPEEDS } from "../report/slo.ts";
import { findingRows, isOpenEnded } from "../sweep/conclude.ts";
import { axisHeading } from "../sweep/formats.ts";
import { holds } from "../sweep/point.ts";
import type { Point, Sweep } from "../sweep/types.ts";
import { grouped } from "../words.ts";
import type { Curves, Ink, Mark, Series } from "./browser/chart.ts";
import { type Content, html } from "./markup.ts";
import { page } from "./page.ts";
import { amount, badge, columns, figure, omissions, section, TONES, type Tone, table, verdictCard } from "./parts.ts";

const SPEED_INKS: Ink[] = ["green", "amber", "violet"];
/** More loads than this would crowd the axis as its ticks. */
const MOST_TICKS = 12;

function loadText(load: number): string {
  return String(Number(load.toPrecision(6)));
}

function seriesOf(points: Point[], label: string, ink: Ink, of: (result: Report) => number | null | undefined): Series {
  return { label, ink, style: "points", values: points.map(({ result }) => of(result) ?? null) };
}

function againstLoad(sweep: Sweep, unit: string, series: Series[], limit?: Mark): Curves {
  const { axis, points, knee, best } = sweep;
  const xs = points.map(({ load }) => load);
  const offered = `${arrivalNoun(points[0]?.result.settings?.multiTurn)}s a second offered`;
  const log = (xs.at(-1) as number) >= 16 * (xs[0] as number);
  const marks: Mark[] = [];
  if (knee !== null) marks.push({ on: "x", at: knee, label: "knee", ink: "muted" });
  const label = isOpenEnded(sweep) ? "still within limits" : "most within limits";
  if (best !== null) marks.push({ on: "x", at: best, label, ink: "green" });
  const values = series.flatMap((each) => each.values.filter((value) => value !== null));
  const isSteep = unit === "ms" && Math.max(...values) > 30 * Math.min(...values);
  const isEven = xs.length <= MOST_TICKS && xs.every((x, at) => at === 0 || x > 1.15 * (xs[at - 1] as number));
  return {
    kind: "curves",
    x: { label: axis === "rate" ? offered : axis, log, ...(isEven && { ticks: xs }) },
    y: { label: unit, log: isSteep },
    xs,
    series,
    marks: limit ? [...marks, limit] : marks,
  };
}

function latencyFigure(sweep: Sweep, title: string, key: "ttftMs" | "tpotMs" | "e2eMs"): Content {
  const { points, objective } = sweep;
  const limitMs = objective?.slo[key];
  const statistics = new Set(["p50", objective?.percentile ?? "p99", "p99"] as const);
  const series = [...statistics].map((name) =>
    seriesOf(points, name, name === "p50" ? "blue" : name === "p99" ? "violet" : "amber", (run) => run[key]?.[name]),
  );
  const label = `limit on ${objective?.percentile}`;
  const limit: Mark | undefined = limitMs === undefined ? undefined : { on: "y", at: limitMs, label, ink: "red" };
  return figure(title, "", againstLoad(sweep, "ms", series, limit));
}

function latencyThroughput({ points, axis }: Sweep): Content {
  const seconds = ({ result }: Point) => (result.e2eMs?.mean ?? 0) / 1000;
  const measured = points.filter(seconds).sort((a, b) => seconds(a) - seconds(b));
  return figure("Throughput against latency", `each point is labelled with its ${axis}`, {
    kind: "curves",
    x: { label: "mean end-to-end latency (s)" },
    y: { label: "requests a second" },
    xs: measured.map(seconds),
    series: [{ ...seriesOf(measured, "completed", "blue", ({ rps }) => rps), style: "dots" }],
    route: points.filter(seconds).map((point) => ({ place: measured.indexOf(point), label: loadText(point.load) })),
  });
}

function curves(sweep: Sweep): Content {
  const { points } = sweep;
  const tokens = seriesOf(points, "output tokens/s", "blue", (run) => run.outputTokensPerS);
  const effective = [
    seriesOf(points, "all", "blue", ({ rps }) => rps),
    ...FASTGEN_SPEEDS.map((speed, at) =>
      seriesOf(points, `${speed} tokens/s`, SPEED_INKS[at] as Ink, (run) => run.effectiveThroughput?.[at]?.rps),
    ),
    seriesOf(points, "goodput", "red", ({ goodput }) => goodput?.rps),
  ];
  return columns(
    figure("Throughput", "", againstLoad(sweep, "tokens/s", [tokens])),
    latencyThroughput(sweep),
    latencyFigure(sweep, "TTFT", "ttftMs"),
    latencyFigure(sweep, "TPOT", "tpotMs"),
    latencyFigure(sweep, "End-to-end latency", "e2eMs"),
    figure(
      "Effective throughput",
      "requests that kept a reader's pace, as in FastGen",
      againstLoad(sweep, "requests a second", effective),
    ),
  );
}

function pointTable(sweep: Sweep): Content {
  const { points, objective } = sweep;
  const outcomes = [objective && "Limits", !points.every(holds) && "Why it missed"];
  const header = [axisHeading(sweep), "RPS", "Output tokens/s"];
  return table(
    [...header, "TTFT p50 (ms)", "TTFT p99", "TPOT p50 (ms)", "TPOT p99", "Failed", "Verdict", ...outcomes],
    points.map(({ load, meets, misses, result }) => [
      loadText(load),
      ...[result.rps, result.outputTokensPerS].map(amount),
      ...[result.ttftMs, result.tpotMs].flatMap((ms) => [amount(ms?.p50), amount(ms?.p99)]),
      grouped(result.requests.failed),
      badge(result.verdict, TONES[result.verdict]),
      meets !== null && badge(meets ? "met" : "missed", meets ? "good" : "bad"),
      html`<div class="reason">${misses.join("; ")}</div>`,
    ]),
  );
}

function describeOutcome({ interrupted, objective, best, points }: Sweep): [word: string, tone: Tone] {
  if (interrupted) return ["interrupted", "doubtful"];
  const answer = points.find(({ load }) => load === best);
  if (objective) return answer ? ["limits met", TONES[answer.result.verdict]] : ["limits missed", "bad"];
  const verdict = worstVerdict(points.map(({ result }) => result));
  return [verdict, TONES[verdict]];
}

export function sweepPage(sweep: Sweep): string {
  const results = sweep.points.map(({ result }) => result);
  return page({ kind: "sweep", title: sweep.subject, lines: [sweep.workload] }, [
    verdictCard(...describeOutcome(sweep), sweep.summary, findingRows(sweep)),
    sweep.points.length > 0 && [curves(sweep), section("Each point", pointTable(sweep))],
    omissions(mergeChecksNotMade(results), results.at(-1)?.skippedRecords),
  ]);
}
