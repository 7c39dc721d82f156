import { InputError } from "../../../errors.ts";
import type { GpuSource } from "../../gpu-use.ts";
import { type GpuReading, type GpuSample, type GpuUse, gpuKey, summarizeGpus } from "../../gpu-use.ts";
import { counted, listed } from "../../words.ts";
import type { GpuOptions } from "../options.ts";
import { openDcgm } from "./dcgm.ts";
import { openNvml } from "./nvml.ts";

const SAMPLE_EVERY_MS = 250;
/** With this many samples, every other one is dropped and sampling slows to half. */
const MOST_SAMPLES = 4000;

function chooseGpus(found: GpuReading[], { gpus: count, gpuIds }: GpuOptions, source: string): GpuReading[] {
  const isNamed = (id: string, { index, uuid }: GpuReading) => id === index || id.toLowerCase() === uuid?.toLowerCase();
  const missing = gpuIds?.find((id) => !found.some((gpu) => isNamed(id, gpu)));
  const has = `${source} has GPU ${listed(found.map(({ index }) => index))}`;
  if (missing !== undefined) throw new InputError(`--gpu-ids names ${missing}, but ${has}.`);
  const chosen = found.filter((gpu) => gpuIds?.some((id) => isNamed(id, gpu)) ?? true);
  if (count === undefined || count === chosen.length) return chosen;
  throw new InputError(
    gpuIds
      ? `--gpus is ${count}, but --gpu-ids names ${counted(chosen.length, "GPU")}. Drop --gpus.`
      : `--gpus is ${count}, but ${has}. Name the server's own with --gpu-ids, or drop --gpus.`,
  );
}

/** Samples GPUs through one run. A source that fails during the run only leaves fewer samples. */
export class GpuSampler {
  readonly #source: GpuSource;
  readonly #isChosen: boolean;
  readonly #keys: Set<string>;
  #samples: GpuSample[];
  #everyMs = SAMPLE_EVERY_MS;
  #timer: NodeJS.Timeout | undefined;
  #isStopped = false;

  constructor(source: GpuSource, gpus: GpuReading[], isChosen: boolean) {
    this.#source = source;
    this.#isChosen = isChosen;
    this.#keys = new Set(gpus.map(gpuKey));
    this.#samples = [{ atMs: Date.now(), gpus }];
  }

  /** Resolves after the first sample, which shows what an exporter served before the run. */
  async start(): Promise<void> {
    const askedMs = Date.now();
    const found = await this.#source.read().catch(() => []);
    if (this.#isStopped) return;
    this.#samples.push({ atMs: (askedMs + Date.now()) / 2, gpus: found.filter((gpu) => this.#keys.has(gpuKey(gpu))) });
    if (this.#samples.length === MOST_SAMPLES) {
      this.#samples = this.#samples.filter((_, at) => at % 2 === 0);
      this.#everyMs *= 2;
    }
    this.#timer = setTimeout(() => void this.start(), this.#everyMs);
  }

  async stop(): Promise<void> {
    this.#isStopped = true;
    clearTimeout(this.#timer);
    await this.#source.close();
  }

  /** Only what was read between the two Unix times counts. */
  summarize(fromMs: number, toMs: number): GpuUse {
    const { name: source, isLive } = this.#source;
    return summarizeGpus(this.#samples, { source, isLive, isChosen: this.#isChosen, fromMs, toMs });
  }
}

/** Undefined without `--gpu-telemetry`. It takes a first reading, so that a wrong flag is refused before the run. */
export async function openGpuSampler(options: GpuOptions): Promise<GpuSampler | undefined> {
  const { gpus: count, gpuTelemetry, gpuIds } = options;
  if (gpuTelemetry === undefined) {
    if (gpuIds) throw new InputError("--gpu-ids chooses the GPUs that --gpu-telemetry reads. Add that, or use --gpus.");
    return undefined;
  }
  const source = gpuTelemetry.toLowerCase() === "nvml" ? openNvml() : openDcgm(gpuTelemetry);
  try {
    return new GpuSampler(source, chooseGpus(await source.read(), options, source.name), Boolean(count ?? gpuIds));
  } catch (error) {
    await source.close();
    throw error;
  }
}
