import { type Command, InvalidArgumentError } from "commander";
import { integer, someText } from "./values.ts";

function gpuIds(text: string): string[] {
  const ids = text.trim().split(/\s*,\s*/);
  if (ids.every((id) => /^(\d+|GPU-[\w-]+)$/i.test(id))) return ids;
  throw new InvalidArgumentError("It must list indices or UUIDs as nvidia-smi -L shows them, such as 0,1.");
}

export function addGpuFlags(command: Command): void {
  command
    .optionsGroup("GPUs:")
    .option("--gpus <n>", "of one replica, for tokens/s per GPU (default: counted by --gpu-telemetry)", integer(1))
    .option("--gpu-telemetry <source>", "read power and use from nvml, or from a dcgm-exporter's URL", someText)
    .option("--gpu-ids <list>", "the GPUs to read, such as 0,1 (default: all that are in use)", gpuIds);
}
