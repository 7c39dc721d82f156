import { counted, grouped, megabytes, percent, type Row } from "../../bench/words.ts";
import type { EngineInfo, EngineStats } from "../../engine/types.ts";

/** The engine's counters over the timed run, with the figures that follow from them. */
export interface EngineUse extends EngineStats {
  executorBusyShare: number | null;
  peakCacheBytes: number;
}

export function engineUse(info: EngineInfo, stats: EngineStats, durationS: number): EngineUse {
  const busyMs = info.backend === "cpu" ? stats.executorMs : stats.deviceMs;
  return {
    ...stats,
    // After Ctrl-C, the last step can outlast the last request.
    executorBusyShare: durationS > 0 ? Math.min(1, busyMs / 1000 / durationS) : null,
    peakCacheBytes: stats.peakUsedBlocks * info.blockBytes,
  };
}

function whereItRuns({ backend, device, kernels, threads, eager, whyNotCuda, tp }: EngineInfo): string {
  if (backend === "cuda")
    return [backend, tp > 1 && `${tp} cards`, device, kernels, eager && "eager"].filter(Boolean).join(", ");
  return `${backend}, ${kernels}, ${counted(threads, "thread")}${tp > 1 ? ` in ${tp} ranks` : ""}${whyNotCuda ? `; ${whyNotCuda.summary}` : ""}`;
}

export function modelRow(info: EngineInfo, dummyWeights = false): Row {
  const cache = info.cacheFormat.startsWith("int") ? `, ${info.cacheFormat} cache` : "";
  return ["Model", `${info.model} (${dummyWeights ? "dummy " : ""}${info.weightFormat}${cache}; ${whereItRuns(info)})`];
}

export function engineRows(info: EngineInfo, use: EngineUse | undefined): Row[] {
  if (!use) return [["Engine", "stopped during the run, so its counters are lost"]];
  const busy = use.executorBusyShare === null ? "-" : percent(use.executorBusyShare);
  const blocks = `${grouped(use.peakUsedBlocks)} of ${counted(info.blockCount, "block")}`;
  return [
    ["Executor busy", `${busy} of the run, in ${counted(use.steps, "step")}`],
    ["Preemptions", grouped(use.preemptions)],
    [
      "Peak cache use",
      `${blocks} (${megabytes(use.peakCacheBytes)}); requests held at most ${grouped(use.peakHeldBlocks)}`,
    ],
  ];
}
