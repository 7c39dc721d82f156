// GPU readings from the Prometheus page of NVIDIA's dcgm-exporter.
import { sum } from "simple-statistics";
import { InputError } from "../../../errors.ts";
import type { GpuReading, GpuSource } from "../../gpu-use.ts";
import { matchSeries } from "../../prometheus.ts";
import { createProbe } from "../../targets/http/probe.ts";
import { publicUrl } from "../../targets/secrets.ts";
import { printable } from "../../words.ts";

/** Each field's unit is mJ, W, % or MiB. DCGM marks a value that it lacks with a number far above `most`. */
const FIELDS = {
  energyJ: { family: "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", scale: 1e-3, most: 2 ** 53 },
  powerW: { family: "DCGM_FI_DEV_POWER_USAGE", scale: 1, most: 1e5 },
  utilization: { family: "DCGM_FI_DEV_GPU_UTIL", scale: 0.01, most: 100 },
  memoryBytes: { family: "DCGM_FI_DEV_FB_USED", scale: 2 ** 20, most: 1e8 },
};
const readSeries = matchSeries(Object.values(FIELDS).map(({ family }) => family));

const TIMEOUT_MS = 5000;
const LONGEST_LABEL = 80;

function parseLabels(labels: string): Map<string, string> {
  const pairs = [...labels.matchAll(/(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"/g)];
  return new Map(pairs.map(([, name = "", value = ""]) => [name.toLowerCase(), printable(value, LONGEST_LABEL)]));
}

/** A GPU has a row for each MIG instance, and one for each pod that shares it. All of them repeat its power. */
export function parseDcgmPage(page: string): GpuReading[] {
  const gpus = new Map<string, { reading: GpuReading; memories: Map<string | undefined, number> }>();
  const series = readSeries(page);
  for (const [name, { family, scale, most }] of Object.entries(FIELDS)) {
    for (const { labels: text, value } of series.filter((each) => each.family === family)) {
      const labels = parseLabels(text);
      const [index, uuid, instance] = [labels.get("gpu"), labels.get("uuid") || undefined, labels.get("gpu_i_id")];
      if (index === undefined) continue;
      const gpu = gpus.get(uuid ?? index) ?? {
        reading: { index, uuid, model: labels.get("modelname") } as GpuReading,
        memories: new Map(),
      };
      gpus.set(uuid ?? index, gpu);
      if (instance !== undefined) gpu.reading.isMig = true;
      if (value < 0 || value > most) continue;
      if (name !== "memoryBytes") gpu.reading[name as keyof typeof FIELDS] = scale * value;
      else {
        // Memory alone is counted for each instance, unless the whole GPU has a row too.
        gpu.memories.set(instance, scale * value);
        gpu.reading.memoryBytes = gpu.memories.get(undefined) ?? sum([...gpu.memories.values()]);
      }
    }
  }
  return [...gpus.values()].map(({ reading }) => reading);
}

export function openDcgm(address: string): GpuSource {
  const url = URL.parse(address);
  if (!url || !/^https?:$/.test(url.protocol))
    throw new InputError(
      "--gpu-telemetry must be nvml, or dcgm-exporter's URL, such as http://localhost:9400/metrics.",
    );
  if (url.pathname === "/") url.pathname = "/metrics";
  const name = publicUrl(url.href);
  // The server's API key is not for the exporter, so no header is sent.
  const probe = createProbe({ url: url.href, headers: {}, insecure: false, keepAlive: false }, TIMEOUT_MS);
  return {
    name,
    isLive: false,
    async read() {
      const { status, text } = await probe(url.href);
      const gpus = status === 200 ? parseDcgmPage(text) : [];
      if (gpus.length > 0) return gpus;
      const cause = status === 200 ? `has no field such as ${FIELDS.powerW.family}` : `answered ${status}`;
      throw new InputError(`${name} ${cause}. Give dcgm-exporter's page, which is usually on port 9400.`);
    },
    async close() {},
  };
}
