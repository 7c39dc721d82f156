import { extent, median } from "simple-statistics";
import type { Machine } from "./limits.ts";
import { describeSetting, type Setting } from "./llama-cpp/settings.ts";
import type { ThroughputResult } from "./llmbench.ts";

/** Tokens a second, measured one after another. */
export interface Round {
  limit?: number;
  ours: number;
  theirs: number | undefined;
}

export interface SpeedRow {
  name: string;
  rounds: Round[];
  setting: Setting | undefined;
}

/** Markdown. Every cell is the median over the rounds, so a ratio is of figures measured side by side. */
export function speedTable(rows: SpeedRow[]): string {
  const header = ["Work", "Limit", "llmbench", "Of the limit", "llama.cpp", "Ratio", "llama.cpp's best setting"];
  const body = rows.map(({ name, rounds, setting }) => {
    const cell = (figure: (round: Round) => number | undefined, digits = 0, unit = "") => {
      const values = rounds.flatMap((round) => figure(round) ?? []);
      return values.length > 0 ? median(values).toFixed(digits) + unit : "";
    };
    return [
      name,
      cell(({ limit }) => limit),
      cell(({ ours }) => ours),
      cell(({ ours, limit }) => limit && (100 * ours) / limit, 0, "%"),
      cell(({ theirs }) => theirs),
      cell(({ ours, theirs }) => theirs && ours / theirs, 2),
      setting ? describeSetting(setting) : "",
    ];
  });
  return [header, header.map(() => "---"), ...body].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

export function machineLine(machines: Machine[]): string {
  const range = (key: keyof Machine) => extent(machines.map((machine) => Math.round(machine[key] / 1e9))).join(" to ");
  return `${range("flops")} GFLOP/s, ${range("bytesPerS")} GB/s.`;
}

export function memoryLine({ peakMemoryBytes, engine: { info, stats } }: ThroughputResult): string {
  const megabytes = (bytes: number) => `${(bytes / 1e6).toFixed(0)} MB`;
  const cacheBytes = stats.peakUsedBlocks * info.blockBytes;
  return (
    `Peak memory: ${megabytes(peakMemoryBytes)}, of which ${megabytes(info.weightBytes)} is weights, ` +
    `${megabytes(cacheBytes)} cache and ${megabytes(peakMemoryBytes - info.weightBytes - cacheBytes)} the rest.`
  );
}
