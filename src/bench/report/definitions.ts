// One run's metrics as other benchmarks define them. test/peers/definitions.test.ts checks each against its own code.

import type { RequestRecord } from "../record.ts";
import { grouped } from "../words.ts";
import { addGaps, LATENCIES, LATENCY_LABELS, type Latency } from "./latencies.ts";
import type { Metrics } from "./metrics.ts";
import { Samples } from "./samples.ts";

const TOOLS = { vllm: "vLLM", aiperf: "AIPerf", guidellm: "GuideLLM", lmdeploy: "lmdeploy" };
const SUMMARIES = ["mean", "p50", "p99"] as const;

type Tool = keyof typeof TOOLS;

type Summary = Record<(typeof SUMMARIES)[number], number>;

export type ToolMetrics = Pick<Metrics, "rps" | "outputTokensPerS"> & Record<`${Latency}Ms`, Summary | null>;
export type Definitions = Record<Tool, ToolMetrics>;

export const DEFINITION_NOTES: [tool: string, note: string][] = [
  ["All four", "count from when a request was sent, not from when it was due."],
  ["vLLM", "also takes the role announcement as the first token, which records don't keep."],
  ["AIPerf", "has no TPOT: its ITL is each response's mean gap. Its clock stops at the last token."],
  ["GuideLLM", "includes TTFT in TPOT, weights TPOT and ITL by tokens, and does not interpolate."],
  ["lmdeploy", "drops answers shorter than asked, and leaves the whole first chunk out of TPOT."],
];

interface Collector {
  add(value: number, weight?: number): void;
  distribution(): Summary | null;
}

/** A percentile is the smallest value whose cumulative weight reaches it. */
class WeightedSamples implements Collector {
  readonly #samples: { value: number; weight: number }[] = [];

  add(value: number, weight = 1): void {
    this.#samples.push({ value, weight });
  }

  distribution(): Summary | null {
    const samples = this.#samples.sort((a, b) => a.value - b.value);
    const total = samples.reduce((sum, { weight }) => sum + weight, 0);
    if (total === 0) return null;
    const quantile = (share: number) => {
      let reached = 0;
      for (const { value, weight } of samples) {
        reached += weight;
        if (reached / total >= share) return value;
      }
      return Number.NaN;
    };
    const mean = samples.reduce((sum, { value, weight }) => sum + value * weight, 0) / total;
    return { mean, p50: quantile(0.5), p99: quantile(0.99) };
  }
}

type Collectors = Record<Latency, Collector>;

interface TimedResponse extends Pick<RequestRecord, "sentMs" | "endMs" | "chunksMs"> {
  firstMs: number;
  lastMs: number;
  tokens: number;
}

/** The latencies that each tool derives from a response, beyond its TTFT. */
const MEASURES: Record<Tool, (response: TimedResponse, into: Collectors) => void> = {
  vllm({ sentMs, firstMs, lastMs, tokens, chunksMs }, { tpot, itl, e2e }) {
    if (tokens > 1) tpot.add((lastMs - firstMs) / (tokens - 1));
    addGaps(itl, chunksMs);
    e2e.add(lastMs - sentMs);
  },
  aiperf({ sentMs, firstMs, lastMs, tokens }, { itl, e2e }) {
    if (tokens > 1) itl.add((lastMs - firstMs) / (tokens - 1));
    e2e.add(lastMs - sentMs);
  },
  guidellm({ sentMs, firstMs, lastMs, endMs, tokens }, { tpot, itl, e2e }) {
    if (tokens > 0) tpot.add((lastMs - sentMs) / tokens, tokens);
    if (tokens > 1) itl.add((lastMs - firstMs) / (tokens - 1), tokens - 1);
    e2e.add(endMs - sentMs);
  },
  lmdeploy({ sentMs, firstMs, lastMs, tokens, chunksMs }, { tpot, itl, e2e }) {
    // Records don't count each chunk's tokens, so the first is taken to hold its even share.
    const laterTokens = tokens - Math.ceil(tokens / chunksMs.length);
    if (laterTokens > 0) tpot.add((lastMs - firstMs) / laterTokens);
    else if (tokens > 0) tpot.add((lastMs - sentMs) / tokens);
    addGaps(itl, chunksMs);
    e2e.add(lastMs - sentMs);
  },
};

function succeeded(tool: Tool, record: RequestRecord): boolean {
  if (record.chunksMs.length === 0 || record.outcome === "interrupted" || record.outcome === "cancelled") return false;
  if (tool === "lmdeploy" && record.outputTokens < record.askedTokens) return false;
  // A response of the wrong length fails here, and nowhere else.
  return record.outcome !== "failed" || ["short-output", "long-output"].includes(record.error.cause);
}

function mapValues<Key extends string, From, To>(object: Record<Key, From>, map: (value: From, key: Key) => To) {
  const entries = Object.entries<From>(object).map(([key, value]) => [key, map(value, key as Key)]);
  return Object.fromEntries(entries) as Record<Key, To>;
}

export class DefinitionAccumulator {
  readonly #tools = mapValues(TOOLS, (_, tool) => ({
    tool,
    successes: 0,
    tokens: 0,
    fromMs: Number.POSITIVE_INFINITY,
    toMs: Number.NEGATIVE_INFINITY,
    latencies: mapValues(
      LATENCY_LABELS,
      (): Collector => (tool === "guidellm" ? new WeightedSamples() : new Samples()),
    ),
  }));

  add(record: RequestRecord): void {
    const { sentMs, endMs, chunksMs, outputTokens: tokens } = record;
    const [firstMs, lastMs] = [chunksMs[0] as number, chunksMs.at(-1) as number];
    for (const accumulator of Object.values(this.#tools)) {
      const { tool, latencies } = accumulator;
      const isSuccess = succeeded(tool, record);
      if (isSuccess || tool !== "aiperf") {
        accumulator.fromMs = Math.min(accumulator.fromMs, sentMs);
        accumulator.toMs = Math.max(accumulator.toMs, tool === "aiperf" ? lastMs : endMs);
      }
      if (!isSuccess) continue;
      accumulator.successes++;
      accumulator.tokens += tokens;
      latencies.ttft.add(firstMs - sentMs);
      MEASURES[tool]({ sentMs, endMs, chunksMs, firstMs, lastMs, tokens }, latencies);
    }
  }

  metrics(): Definitions {
    return mapValues(this.#tools, ({ successes, tokens, fromMs, toMs, latencies }) => {
      const perSecond = (count: number) => (successes > 0 && toMs > fromMs ? (1000 * count) / (toMs - fromMs) : null);
      const { ttft, tpot, itl, e2e } = mapValues(latencies, (collector) => {
        const all = collector.distribution();
        return all && { mean: all.mean, p50: all.p50, p99: all.p99 };
      });
      const rates = { rps: perSecond(successes), outputTokensPerS: perSecond(tokens) };
      return { ...rates, ttftMs: ttft, tpotMs: tpot, itlMs: itl, e2eMs: e2e };
    });
  }
}

/** A header, then a row a metric, with a column for each tool. */
export function definitionTable(own: ToolMetrics, others: Definitions, shown: (value: number) => string): string[][] {
  const all = [own, ...Object.values(others)];
  const row = (label: string, of: (metrics: ToolMetrics) => number | null | undefined) => [
    label,
    ...all.map((metrics) => of(metrics) ?? null).map((value) => (value === null ? "-" : shown(value))),
  ];
  return [
    ["As defined by", "llmbench", ...Object.values(TOOLS)],
    row("RPS", ({ rps }) => rps),
    row("Output tokens/s", ({ outputTokensPerS }) => outputTokensPerS),
    ...LATENCIES.flatMap((key) =>
      SUMMARIES.map((name) => row(`${LATENCY_LABELS[key]} ${name} (ms)`, (metrics) => metrics[`${key}Ms`]?.[name])),
    ),
  ];
}

export function definitionText(own: ToolMetrics, others: Definitions): string {
  const rows = definitionTable(own, others, (value) => grouped(value, 2));
  const width = Math.max(...rows.flatMap(([, ...cells]) => cells.map((cell) => cell.length)));
  const lines = rows.map(([label = "", ...cells]) => [label.padEnd(20), ...cells.map((cell) => cell.padStart(width))]);
  const notes = DEFINITION_NOTES.map((note) => `  ${note.join(" ")}`);
  return `${[...lines.map((cells) => cells.join("  ")), ...notes].join("\n")}\n`;
}
