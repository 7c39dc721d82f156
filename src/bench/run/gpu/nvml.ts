import { once } from "node:events";
import { Worker } from "node:worker_threads";
import { InputError, messageOf } from "../../../errors.ts";
import { packagePath } from "../../../paths.ts";
import type { GpuReading, GpuSource } from "../../gpu-use.ts";

/** The GPUs of this machine, from the library that NVIDIA's driver installs. */
export function openNvml(library = "libnvidia-ml.so.1"): GpuSource {
  const worker = new Worker(packagePath("dist/bench/run/gpu/nvml-thread.js"), { workerData: library, execArgv: [] });
  const exited = new Promise((resolve) => worker.once("exit", resolve));
  return {
    name: "NVML",
    isLive: true,
    async read() {
      worker.postMessage("read");
      const [gpus] = await once(worker, "message").catch((error) => {
        throw new InputError(
          `Can't read GPUs through NVML: ${messageOf(error)}. It needs NVIDIA's driver on this machine. ` +
            "For a server elsewhere, give --gpu-telemetry the URL of its dcgm-exporter.",
        );
      });
      return gpus as GpuReading[];
    },
    async close() {
      worker.postMessage("close");
      await exited;
    },
  };
}
