import type { GpuTelemetry, GpuUse } from "../gpu-use.ts";
import { counted, formatAmount, grouped, listed, percent, type Row } from "../words.ts";
import type { Metrics } from "./metrics.ts";

/** Each metric is null where the tokens or the power are unknown. */
export interface GpuMetrics extends GpuUse {
  outputTokensPerSPerGpu: number | null;
  totalTokensPerSPerGpu: number | null;
  energyJ: number | null;
  /** All the energy, that of prefill and idling included, over the output tokens. */
  joulesPerOutputToken: number | null;
  /** All the energy over the input and output tokens together. */
  joulesPerTotalToken: number | null;
}

/** The GPUs served every shard's tokens, so a part of a sharded run gives no per-token metric. */
export function computeGpuMetrics(use: GpuUse, metrics: Metrics, isWholeRun: boolean): GpuMetrics {
  const [output, total] = isWholeRun ? [metrics.outputTokensPerS, metrics.totalTokensPerS] : [];
  const powerW = use.telemetry?.powerW ?? null;
  return {
    ...use,
    outputTokensPerSPerGpu: output ? output / use.count : null,
    totalTokensPerSPerGpu: total ? total / use.count : null,
    energyJ: powerW && powerW * metrics.durationS,
    joulesPerOutputToken: powerW && output ? powerW / output : null,
    joulesPerTotalToken: powerW && total ? powerW / total : null,
  };
}

function telemetryRows(gpu: GpuMetrics, telemetry: GpuTelemetry): [string, (string | 0 | false | null)[]][] {
  const { source, indices, models, powerW, powerFrom, utilization, peakMemoryBytes, notes } = telemetry;
  const { energyJ, joulesPerOutputToken, joulesPerTotalToken } = gpu;
  return [
    ["GPUs", [`${listed(indices)}${models.length > 0 ? ` (${listed(models)})` : ""}`, `read from ${source}`]],
    [
      "GPU use",
      [
        utilization !== null && `${percent(utilization)} utilization on average`,
        peakMemoryBytes !== null && `${grouped(peakMemoryBytes / 2 ** 30, 1)} GiB of memory at most`,
      ],
    ],
    ["GPU power", [powerW !== null && `${grouped(powerW, 1)} W in all on average, from the ${powerFrom}`]],
    [
      "GPU energy",
      [
        energyJ && formatAmount(energyJ, "J"),
        joulesPerOutputToken && formatAmount(joulesPerOutputToken, "J per output token"),
        joulesPerTotalToken && formatAmount(joulesPerTotalToken, "J per total token"),
      ],
    ],
    ...notes.map((note): [string, string[]] => ["GPU note", [note]]),
  ];
}

export function gpuRows(gpu: GpuMetrics | undefined): Row[] {
  if (!gpu) return [];
  const { count, outputTokensPerSPerGpu: output, totalTokensPerSPerGpu: total, telemetry } = gpu;
  const rates = [
    output && `${grouped(output, 1)} output tokens/s`,
    total && `${grouped(total, 1)} total tokens/s, on ${counted(count, "GPU")}`,
  ];
  return [["Per GPU", rates] as const, ...(telemetry ? telemetryRows(gpu, telemetry) : [])]
    .map(([label, parts]): Row => [label, parts.filter(Boolean).join(", ")])
    .filter(([, text]) => text !== "");
}
