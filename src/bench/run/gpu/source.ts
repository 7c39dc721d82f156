import type { GpuReading } from "../../gpu-use.ts";

export interface GpuSource {
  name: string;
  /** Each reading is of the moment when it was asked for. An exporter's may be much older. */
  isLive: boolean;
  /** Gives at least one GPU, or rejects with the cause. */
  read(): Promise<GpuReading[]>;
  close(): Promise<void>;
}
