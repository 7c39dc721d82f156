import type { Samples } from "../report/samples.ts";
import { amount } from "../words.ts";
import type { Curves } from "./browser/chart.ts";

const BARS = 48;
/** Evenly spaced quantiles stand for a larger sample, and include its extremes. */
const MOST_QUANTILES = 10_000;
const SHORTEST_MS = 0.01;
/** A wider range than this ratio gets a logarithmic axis. */
const LOG_FROM = 10;

export function histogram(samples: Samples): Curves | undefined {
  if (samples.count === 0) return undefined;
  const count = Math.min(samples.count, MOST_QUANTILES);
  const values = Array.from({ length: count }, (_, rank) =>
    Math.max(SHORTEST_MS, samples.quantile(rank / Math.max(1, count - 1))),
  );
  const [min, max] = [values[0] as number, values.at(-1) as number];
  const log = max / min > LOG_FROM;
  const [toAxis, fromAxis] = log ? [Math.log, Math.exp] : [Number, Number];
  const width = (toAxis(max) - toAxis(min) || min / 10) / (BARS - 1);
  const shares = new Array<number>(BARS).fill(0);
  for (const value of values) (shares[Math.round((toAxis(value) - toAxis(min)) / width)] as number) += 100 / count;
  return {
    kind: "curves",
    x: { label: "ms", log },
    y: { label: "% of samples" },
    xs: shares.map((_, bar) => fromAxis(toAxis(min) + bar * width)),
    series: [{ label: "% of samples", ink: "blue", style: "bars", values: shares.map((share) => share || null) }],
    marks: [50, 99].map((percent) => {
      const ms = samples.quantile(percent / 100);
      return { on: "x", at: Math.max(min, ms), label: `p${percent} ${amount(ms)}`, ink: "muted" };
    }),
  };
}
