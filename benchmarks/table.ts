import { describeSetting, type Trial } from "./llama-cpp/settings.ts";
import type { ThroughputResult } from "./llmbench.ts";

export interface SpeedRow {
  name: string;
  limit?: number;
  ours: number;
  peer: Trial | undefined;
}

/** Markdown, in tokens a second. */
export function speedTable(rows: SpeedRow[]): string {
  const header = ["Work", "Limit", "llmbench", "llama.cpp", "Ratio", "llama.cpp's best setting"];
  const body = rows.map(({ name, limit, ours, peer }) => {
    const speed = (value: number) => `${value.toFixed(0)}${limit ? ` (${((100 * value) / limit).toFixed(0)}%)` : ""}`;
    const theirs = peer
      ? [speed(peer.tokensPerS), (ours / peer.tokensPerS).toFixed(2), describeSetting(peer.setting)]
      : ["", "", ""];
    return [name, limit?.toFixed(0) ?? "", speed(ours), ...theirs];
  });
  return [header, header.map(() => "---"), ...body].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

export function memoryLine({ peakMemoryBytes, engine: { info, stats } }: ThroughputResult): string {
  const megabytes = (bytes: number) => `${(bytes / 1e6).toFixed(0)} MB`;
  const cacheBytes = stats.peakUsedBlocks * info.blockBytes;
  return (
    `Peak memory: ${megabytes(peakMemoryBytes)}, of which ${megabytes(info.weightBytes)} is weights, ` +
    `${megabytes(cacheBytes)} cache and ${megabytes(peakMemoryBytes - info.weightBytes - cacheBytes)} the rest.`
  );
}
