// What the GPUs did over a run, from readings that were taken while it went on.
import { mean, sum } from "simple-statistics";
import { listed, percent } from "./words.ts";

/** One physical GPU at one moment. What the source does not publish is absent. */
export interface GpuReading {
  index: string;
  uuid?: string | undefined;
  model?: string | undefined;
  /** A counter, which a driver reload resets. */
  energyJ?: number | undefined;
  powerW?: number | undefined;
  /** From 0 to 1. */
  utilization?: number | undefined;
  memoryBytes?: number | undefined;
  isMig?: boolean | undefined;
}

export interface GpuSource {
  name: string;
  /** Each reading is of the moment when it was asked for. An exporter's may be much older. */
  isLive: boolean;
  /** Gives at least one GPU, or rejects with the cause. */
  read(): Promise<GpuReading[]>;
  close(): Promise<void>;
}

export interface GpuSample {
  /** Unix time. */
  atMs: number;
  gpus: GpuReading[];
}

/** A quantity is null unless every GPU gave it, since a sum over some of them would read low. */
export interface GpuTelemetry {
  /** `NVML`, or the exporter's URL. */
  source: string;
  indices: string[];
  models: string[];
  /** The mean over the run, of all the GPUs together. */
  powerW: number | null;
  powerFrom: "energy counter" | "power readings" | null;
  /** The mean over the run and the GPUs, from 0 to 1. */
  utilization: number | null;
  /** The sum of each GPU's peak. */
  peakMemoryBytes: number | null;
  /** What is missing or doubtful, each as a sentence. */
  notes: string[];
}

export interface GpuUse {
  count: number;
  telemetry?: GpuTelemetry | undefined;
}

export function gpuKey({ uuid, index }: GpuReading): string {
  return uuid ?? index;
}

type Timed = GpuReading & { atMs: number };

const QUANTITIES = ["energyJ", "powerW", "utilization", "memoryBytes"] as const;
type Quantity = (typeof QUANTITIES)[number];
/** The driver keeps about half of this for itself. */
const EMPTY_BYTES = 2 ** 30;
const LEAST_COVERAGE = 0.75;

/** The counter's mean rise a second. An interval in which it fell holds a reset, and is left out. */
function measureCounter(readings: Timed[]): { powerW: number; spanMs: number } | undefined {
  const counted = readings.filter(({ energyJ }) => energyJ !== undefined);
  let [joules, spanMs] = [0, 0];
  for (const [at, { energyJ = 0, atMs }] of counted.entries()) {
    const previous = counted[at - 1];
    if (!previous || energyJ < (previous.energyJ as number)) continue;
    joules += energyJ - (previous.energyJ as number);
    spanMs += atMs - previous.atMs;
  }
  return joules > 0 && spanMs > 0 ? { powerW: (1000 * joules) / spanMs, spanMs } : undefined;
}

/** An exporter serves the same values until it next collects them, so a reading is dated by when it first shows. */
function summarizeGpu(all: Timed[], fromMs: number, toMs: number, isLive: boolean) {
  const isInRun = ({ atMs }: Timed) => atMs >= fromMs && atMs <= toMs;
  const changesIn = (names: readonly Quantity[]) =>
    all.filter((each, at) => at > 0 && isInRun(each) && names.some((name) => each[name] !== all[at - 1]?.[name]));
  const updates = changesIn(QUANTITIES);
  const hasCounter = all.some(({ energyJ }) => energyJ);
  // With no counter, a steady GPU and a stale page look the same.
  const isUndated = !isLive && !hasCounter && updates.length === 0;
  const [freshFromMs, freshToMs] = [updates[0]?.atMs ?? Number.NaN, hasCounter ? updates.at(-1)?.atMs : toMs];
  const fresh = all.filter(
    (each) => isInRun(each) && (isLive || isUndated || (each.atMs >= freshFromMs && each.atMs <= (freshToMs ?? 0))),
  );
  const valuesOf = (name: Quantity) => fresh.flatMap((reading) => reading[name] ?? []);
  const [powers, utilizations, memories] = [valuesOf("powerW"), valuesOf("utilization"), valuesOf("memoryBytes")];
  const counter = measureCounter(changesIn(["energyJ"]));
  const freshMs = (fresh.at(-1)?.atMs ?? 0) - (fresh[0]?.atMs ?? 0);
  // A single update of an exporter is one instant of the run, which says too little of its mean.
  const hasMeans = isLive || isUndated || freshMs > 0;
  return {
    ...(all[0] as Timed),
    isUndated,
    hasCounter: counter !== undefined,
    coverage: (counter?.spanMs ?? freshMs) / (toMs - fromMs),
    isStale: fresh.length === 0 || !hasMeans,
    powerW: counter?.powerW ?? (hasMeans && powers.length > 0 ? mean(powers) : undefined),
    utilization: hasMeans && utilizations.length > 0 ? mean(utilizations) : undefined,
    memoryBytes: memories.length > 0 ? Math.max(...memories) : undefined,
  };
}

type Summary = ReturnType<typeof summarizeGpu>;

function listNotes(gpus: Summary[], idle: Summary[], isLive: boolean): string[] {
  const names = (some: Summary[]) => `GPU ${listed(some.map(({ index }) => index))}`;
  const faster = "Make the run longer, or start dcgm-exporter with --collect-interval 1000 (its default is 30 s).";
  const advice = isLive ? "Make the run longer." : faster;
  const stale = gpus.filter(({ isStale }) => isStale);
  const powerless = gpus.filter(({ isStale, powerW }) => !isStale && powerW === undefined);
  const coverage = Math.min(...gpus.map((gpu) => gpu.coverage));
  return [
    idle.length > 0 && `${names(idle)} stayed idle and empty, and so did not count. --gpu-ids chooses the GPUs.`,
    stale.length > 0 && `${names(stale)} had too few new readings during the run. ${advice}`,
    powerless.length > 0 && `${names(powerless)} gave neither energy nor power.`,
    stale.length === 0 && coverage < LEAST_COVERAGE && `Readings cover only ${percent(coverage)} of the run. ${advice}`,
    gpus.some(({ isUndated, isStale }) => isUndated && !isStale) &&
      `The readings never changed, so they may be from before the run. ${faster}`,
    gpus.some(({ isMig }) => isMig) && "With MIG, the readings are those of the whole GPU, with all its instances.",
  ].filter((note) => note !== false);
}

export interface GpuWindow {
  source: string;
  /** Each reading is of the moment when it was asked for, as NVML's are. */
  isLive: boolean;
  /** The user named the GPUs or gave their number, so idle ones count too. */
  isChosen: boolean;
  fromMs: number;
  toMs: number;
}

/** The first sample is from before the run, and says which GPUs there are. */
export function summarizeGpus(samples: GpuSample[], { source, isLive, isChosen, fromMs, toMs }: GpuWindow): GpuUse {
  const all = (samples[0] as GpuSample).gpus.map((first) => {
    const isSame = (gpu: GpuReading) => gpuKey(gpu) === gpuKey(first);
    const readings = samples.flatMap(({ atMs, gpus }) => gpus.filter(isSame).map((gpu) => ({ ...gpu, atMs })));
    return summarizeGpu(readings, fromMs, toMs, isLive);
  });
  const empty = all.filter(({ utilization, memoryBytes = EMPTY_BYTES }) => !utilization && memoryBytes < EMPTY_BYTES);
  const idle = isChosen || empty.length === all.length ? [] : empty;
  const gpus = all.filter((gpu) => !idle.includes(gpu));
  const total = (name: "powerW" | "utilization" | "memoryBytes") =>
    gpus.every((gpu) => gpu[name] !== undefined) ? sum(gpus.map((gpu) => gpu[name] as number)) : null;
  const [powerW, utilization] = [total("powerW"), total("utilization")];
  const powerFrom = gpus.every(({ hasCounter }) => hasCounter) ? "energy counter" : "power readings";
  return {
    count: gpus.length,
    telemetry: {
      source,
      indices: gpus.map(({ index }) => index),
      models: [...new Set(gpus.flatMap(({ model }) => model ?? []))],
      powerW,
      powerFrom: powerW === null ? null : powerFrom,
      utilization: utilization && utilization / gpus.length,
      peakMemoryBytes: total("memoryBytes"),
      notes: listNotes(gpus, idle, isLive),
    },
  };
}
