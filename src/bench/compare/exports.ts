// One side's runs in other tools' formats. Each metric is the median over the runs.
import { extent, median } from "simple-statistics";
import type { LoadPattern } from "../record.ts";
import { counted, formatAmount } from "../words.ts";
import { describeWorkload } from "./compare.ts";
import type { Metric } from "./metrics.ts";
import type { Run } from "./runs.ts";

const VLLM_LATENCIES = { ttft: "ttftMs", tpot: "tpotMs", itl: "itlMs", e2el: "e2eMs" } as const;
const VLLM_STATISTICS = { mean: "mean", median: "p50", std: "std", p90: "p90", p95: "p95", p99: "p99" } as const;
const VLLM_BACKENDS = new Map([
  ["openai-completions", "openai"],
  ["openai-chat", "openai-chat"],
]);

/** The keys of `vllm bench serve --save-result`, less those that a result can't give. */
export function vllmResult(runs: Run[]): Record<string, unknown> {
  const [{ settings, run }] = runs as [Run];
  const over = (read: (run: Run) => number | null | undefined) => {
    const values = runs.map(read);
    return values.every((value) => typeof value === "number") ? median(values) : null;
  };
  const count = (read: (run: Run) => number | undefined) => {
    const value = over(read);
    return value && Math.round(value);
  };
  const load = settings.load as LoadPattern | undefined;
  const backend = VLLM_BACKENDS.get(settings.protocol as string) ?? settings.protocol ?? "llmbench";
  const latencies = Object.entries(VLLM_LATENCIES).flatMap(([name, key]) =>
    Object.entries(VLLM_STATISTICS).map(([theirs, ours]) => [
      `${theirs}_${name}_ms`,
      over((each) => each[key]?.[ours]),
    ]),
  );
  return {
    date: new Date(run.originMs).toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-"),
    endpoint_type: backend,
    backend,
    label: settings.label ?? null,
    model_id: settings.model ?? null,
    tokenizer_id: settings.tokenizer ?? settings.model ?? null,
    num_prompts: count(({ requests }) => requests.sent),
    request_rate: load?.kind === "rate" ? load.perS : "inf",
    // JSON has no infinity, which is what vLLM calls constant gaps.
    burstiness: load?.kind === "rate" ? (load.burstiness ?? "inf") : 1,
    max_concurrency: settings.concurrency || null,
    duration: over(({ durationS }) => durationS),
    completed: count(({ requests }) => requests.completed),
    failed: count(({ requests }) => requests.failed),
    total_input_tokens: count(({ tokens }) => tokens.input),
    total_output_tokens: count(({ tokens }) => tokens.output),
    request_throughput: over(({ rps }) => rps),
    request_goodput: over(({ goodput }) => goodput?.rps),
    output_throughput: over(({ outputTokensPerS }) => outputTokensPerS),
    total_token_throughput: over(({ totalTokensPerS }) => totalTokensPerS),
    max_concurrent_requests: count(({ inFlight }) => inFlight?.peak),
    ...Object.fromEntries(latencies.filter(([, value]) => value !== null)),
  };
}

/**
 * For github-action-benchmark's `customSmallerIsBetter`. One direction holds for a whole file there, so a rate is
 * given as the time that one token or request takes.
 */
export function benchmarkActionEntries(runs: Run[], metrics: Metric[]) {
  return metrics.map(({ label, unit, higherIsBetter, read }) => {
    const measured = runs.map((run) => read(run) as number);
    const values = higherIsBetter ? measured.map((rate) => 1000 / rate) : measured;
    const [low, high] = extent(values);
    const typical = `${formatAmount(median(measured), unit)}, the median of ${counted(runs.length, "run")}`;
    return {
      name: higherIsBetter ? `${label}, inverted` : label,
      unit: higherIsBetter ? `ms/${unit.replace("s/s", "")}` : unit,
      value: median(values),
      ...(runs.length > 1 && { range: `± ${Number(((high - low) / 2).toPrecision(2))}` }),
      extra: `${typical}\n${describeWorkload(runs[0] as Run)}`,
    };
  });
}
