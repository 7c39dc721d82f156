// A comparison in words, shared by all its outputs.
import { amountOf, counted, listed } from "../words.ts";
import { MOST_RUNS_PLANNED } from "./change.ts";
import type { CheckedLimit, ComparedFigure, Comparison, Side } from "./types.ts";

type Judged = Pick<Comparison, "decision" | "threshold" | "figures" | "limits">;

/** Five a side catch a regression of 15% through noise of 3%. */
const RUNS_TO_START_WITH = 5;

export function percentOf(share: number, signDisplay: "exceptZero" | "never" = "exceptZero"): string {
  return share.toLocaleString("en-US", { style: "percent", minimumFractionDigits: 1, signDisplay });
}

function thresholdOf({ threshold }: Judged): string {
  return threshold.toLocaleString("en-US", { style: "percent", maximumFractionDigits: 3 });
}

export function intervalOf({ interval }: ComparedFigure): string {
  return interval ? `${percentOf(interval[0])} to ${percentOf(interval[1])}` : "unknown";
}

export function changeOf(figure: ComparedFigure): string {
  const { label, change, interval } = figure;
  return `${label} ${change < 0 ? "fell" : "rose"} ${percentOf(change, "never")}${interval ? ` (${intervalOf(figure)})` : ""}`;
}

export function standingOf({ label, unit, limit, higherIsBetter, candidate, decision }: CheckedLimit): string {
  const side = decision === "pass" ? "within" : higherIsBetter ? "under" : "over";
  return `${label} is ${amountOf(candidate.value, unit)}, ${side} its limit of ${amountOf(limit, unit)}`;
}

function isBeyond(change: number, { higherIsBetter }: ComparedFigure, threshold: number): boolean {
  return (higherIsBetter ? -change : change) > threshold;
}

/** What would settle the figures, which are all inconclusive. */
export function adviceOn(open: ComparedFigure[], threshold: number): string {
  if (open.some(({ interval }) => interval === null)) {
    return (
      "With one run a side the noise is unknown, so no change can be told from chance: the requests of a run share " +
      `its luck. Repeat both sides with --runs ${RUNS_TO_START_WITH}.`
    );
  }
  // One regression settles the whole comparison, while a pass needs every figure.
  const runsFor = (figures: ComparedFigure[]) => figures.map(({ runsToSettle }) => runsToSettle ?? Infinity);
  const worse = open.filter((figure) => isBeyond(figure.change, figure, threshold));
  const runs = worse.length > 0 ? Math.min(...runsFor(worse)) : Math.max(...runsFor(open));
  if (runs === Infinity) {
    return (
      `If the change is as it seems, even ${MOST_RUNS_PLANNED} runs a side would not settle it: it is too near the ` +
      "threshold for this much noise. Make more or longer runs, use a quieter machine, or move --threshold."
    );
  }
  const isLikely = worse.some((figure) => figure.interval?.every((end) => isBeyond(end, figure, threshold)));
  const leaning = isLikely ? "A regression is likely, but runs this few and noisy can't rule out a false alarm. " : "";
  return `${leaning}About ${runs} runs a side would settle it.`;
}

export function summaryOf(judged: Judged): string {
  const { decision, figures, limits } = judged;
  const threshold = thresholdOf(judged);
  const having = <T extends ComparedFigure | CheckedLimit>(items: T[]) =>
    items.filter((each) => each.decision === decision);
  if (decision === "regression") {
    const [worse, broken] = [having(figures).map(changeOf), having(limits).map(standingOf)];
    const changes = worse.length > 0 ? [`Regression: ${listed(worse)}, beyond the threshold of ${threshold}.`] : [];
    return [...changes, ...broken.map((standing) => `Limit broken: ${standing}.`)].join(" ");
  }
  if (decision === "inconclusive") {
    const labels = listed(having(figures).map(({ label }) => label));
    return `Inconclusive: ${labels} may or may not be more than ${threshold} worse. ${adviceOn(having(figures), judged.threshold)}`;
  }
  const reasons = [
    figures.length > 0 && `no figure is more than ${threshold} worse`,
    limits.length > 0 && "every limit is met",
  ].filter(Boolean);
  return `Pass: ${reasons.join(", and ") || "the runs are sound, and nothing else was asked"}.`;
}

export function setupRows({ baseline, candidate, workload, interleaved }: Comparison): [string, string][] {
  const spelt = ({ name, runs }: Side) => `${name} (${counted(runs, "run")}${interleaved ? ", in turns" : ""})`;
  const rows: [string, string][] = [
    ["Candidate", spelt(candidate)],
    ["Workload", workload],
  ];
  return baseline ? [["Baseline", spelt(baseline)], ...rows] : rows;
}

/** Each has a header, and ends in a column of decisions. */
export function tablesOf({ figures, limits, confidence }: Comparison): string[][][] {
  const figureRows = figures.map((figure) => [
    figure.label,
    amountOf(figure.baseline.value, figure.unit),
    amountOf(figure.candidate.value, figure.unit),
    percentOf(figure.change),
    intervalOf(figure),
    figure.decision,
  ]);
  const limitRows = limits.map(({ label, unit, limit, higherIsBetter, candidate, decision }) => [
    label,
    `${higherIsBetter ? "at least" : "at most"} ${amountOf(limit, unit)}`,
    amountOf(candidate.value, unit),
    decision === "pass" ? "met" : "broken",
  ]);
  return [
    [["Figure", "Baseline", "Candidate", "Change", `${100 * confidence}% interval`, "Decision"], ...figureRows],
    [["Figure", "Limit", "Candidate", "Decision"], ...limitRows],
  ].filter((table) => table.length > 1);
}
