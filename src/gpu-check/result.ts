import { grouped, percent } from "../bench/words.ts";
import type { Stage, StageResult } from "./runner.ts";

/** A figure of a stage, or that figure over another. */
interface Measure {
  work: string;
  figure: [stage: string, name: string];
  over?: [stage: string, name: string];
  unit?: number;
}

const BANDWIDTH: Measure["figure"] = ["card", "bytesPerS"];
const PRODUCT_PEAK: Measure["figure"] = ["card", "productFlops"];

/** Set for an H100. */
const TARGETS: (Measure & { target: number })[] = [
  { work: "ShareGPT lengths offline, output tokens/s", figure: ["offline", "outputTokensPerS"], target: 17_000 },
  { work: "Batch-1 decode, of the bandwidth", figure: ["single", "bytesPerS"], over: BANDWIDTH, target: 0.8 },
  { work: "Decode attention, of the bandwidth", figure: ["attention", "bytesPerS"], over: BANDWIDTH, target: 0.85 },
  { work: "GPU busy while requests wait", figure: ["offline", "busyShare"], target: 0.98 },
];

const COMPARISONS: Measure[] = [
  { work: "The card's bandwidth, GB/s", figure: BANDWIDTH, unit: 1e9 },
  { work: "The card's bf16 product peak, TFLOP/s", figure: PRODUCT_PEAK, unit: 1e12 },
  { work: "Offline products, % of that peak", figure: ["offline", "productFlops"], over: PRODUCT_PEAK, unit: 0.01 },
  { work: "Batch-1 decode, tokens/s", figure: ["single", "tokensPerS"] },
  { work: "Batch-1 decode in 4 bits, times 16 bits", figure: ["packed", "tokensPerS"], over: ["single", "tokensPerS"] },
  {
    work: "Batch-1 decode, times transformers",
    figure: ["single", "tokensPerS"],
    over: ["transformers", "singleTokensPerS"],
  },
  {
    work: "The first offline requests, times transformers",
    figure: ["offline", "comparedTokensPerS"],
    over: ["transformers", "comparedTokensPerS"],
  },
];

const WITHHELD = "withheld";

export interface Progress {
  rehearsal: boolean;
  stages: Stage[];
  /** Of the stages that have ended. */
  results: Map<string, StageResult>;
}

function measure({ figure, over, unit = 1 }: Measure, { results }: Progress): number | null {
  const read = ([stage, name]: Measure["figure"]) => results.get(stage)?.figures[name] ?? Number.NaN;
  const value = read(figure) / (over ? read(over) : 1) / unit;
  return Number.isFinite(value) && value > 0 ? value : null;
}

function verdictOf({ stages, results }: Progress): "passed" | "failed" | "unfinished" {
  const statuses = stages.map(({ name, optional }) => ({ status: results.get(name)?.status, optional }));
  if (statuses.some(({ status }) => status === "failed")) return "failed";
  return statuses.every(({ status, optional }) => status === "passed" || (optional && status))
    ? "passed"
    : "unfinished";
}

/** A rehearsal shows which figures came out, and none of their values: they are not a GPU's. */
export function resultOf(progress: Progress) {
  const { rehearsal, stages, results } = progress;
  const shown = (value: number | null) => (rehearsal && value !== null ? WITHHELD : value);
  return {
    rehearsal,
    verdict: verdictOf(progress),
    targets: TARGETS.map(({ target, ...row }) => {
      const value = measure(row, progress);
      const outcome = value === null ? "not measured" : rehearsal ? "rehearsed" : value >= target ? "met" : "missed";
      return { work: row.work, target, measured: shown(value), outcome };
    }),
    comparisons: COMPARISONS.map((row) => ({ work: row.work, measured: shown(measure(row, progress)) })),
    stages: stages.map(({ name }) => {
      const result = results.get(name);
      const figures = Object.entries(result?.figures ?? {}).map(([figure, value]) => [figure, shown(value)]);
      return { name, status: "pending", ...result, figures: Object.fromEntries(figures) };
    }),
  };
}

export function summaryOf({ rehearsal, verdict, targets, comparisons, stages }: ReturnType<typeof resultOf>): string {
  const text = (value: number | string | null, format: (value: number) => string) =>
    typeof value === "number" ? format(value) : (value ?? "-");
  const notPassed = stages.filter(({ status }) => status !== "passed").map(({ name, status }) => `${name}: ${status}`);
  return [
    ...targets.map(({ work, target, measured, outcome }) => {
      const format = target < 1 ? percent : grouped;
      return `${work.padEnd(48)}${text(measured, format).padStart(9)}  target ${format(target)}: ${outcome}`;
    }),
    ...comparisons.map(
      ({ work, measured }) => work.padEnd(48) + text(measured, (ratio) => grouped(ratio, 1)).padStart(9),
    ),
    `${rehearsal ? "Rehearsal, on no GPU" : "GPU check"}: ${verdict}${notPassed.length > 0 ? ` (${notPassed.join("; ")})` : ""}`,
  ].join("\n");
}
