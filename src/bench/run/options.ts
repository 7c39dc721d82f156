// What a user can ask of a run. Each key is a flag's long name in camel case, and times are in seconds.
// Every command's help loads this file, so it imports only types.
import type { ReadingOptions } from "../datasets/source.ts";
import type { Shard } from "../record.ts";
import type { Slo } from "../report/slo.ts";
import type { LengthLimits } from "../workload/types.ts";

export const ARRIVALS = ["poisson", "constant", "gamma"] as const;
export const DEFAULT_SERVER_CONCURRENCY = 16;
export const DEFAULT_ENGINE_CONCURRENCY = 256;
export const VERIFY_DEFAULTS = { answers: 48, tokens: 128, tolerance: 0.5 };

export interface LoadOptions {
  concurrency?: number;
  numPrompts?: number;
  duration?: number;
  rate?: number;
  arrival?: (typeof ARRIVALS)[number];
  burstiness?: number;
  rampTo?: number;
  stagger?: number;
  /** The least and the most. */
  thinkTime?: [number, number];
  maxThinkTime?: number;
  cancelRate?: number;
  warmup: number;
  workers?: number;
  maxTokens?: number;
  seed: number;
  shard?: Shard;
  /** In milliseconds since 1970. */
  startAt?: number;
}

/** How a run's records are judged. */
export interface JudgeOptions {
  maxErrorRate: number;
  slo?: Slo;
  slowAfter?: number;
}

export interface GpuOptions {
  gpus?: number;
  /** `nvml`, or a dcgm-exporter's URL. */
  gpuTelemetry?: string;
  gpuIds?: string[];
}

/** Each tuning flag is absent unless it was given, so that one without `verify` can be refused. */
export interface VerifyOptions {
  /** The reference: a model, or a server's URL. */
  verify?: string;
  verifyAnswers?: number;
  verifyTokens?: number;
  verifyTolerance?: number;
  verifyModel?: string;
  verifyApiKey?: string;
  saveAnswers?: boolean;
}

/** Everything that may change from one run of a benchmark to the next. */
export type RunOptions = LoadOptions & JudgeOptions & GpuOptions & VerifyOptions & { label?: string };

export interface DatasetOptions extends Partial<LengthLimits>, Omit<ReadingOptions, "maxTokens"> {
  shuffle: boolean;
  repeat?: boolean;
  cacheBust: boolean;
  turns?: number;
  speed?: number;
}

/** A parameter that is absent is left to the server. */
export interface SamplingOptions {
  temperature?: number;
  topK?: number;
  topP?: number;
}

export interface ServerOptions extends SamplingOptions {
  url: string;
  protocol?: string;
  model?: string;
  tokenizer?: string;
  apiKey?: string;
  header?: string[];
  insecure?: boolean;
  keepAlive: boolean;
  timeout: number;
  metricsUrl?: string;
  stream: boolean;
  ignoreEos: boolean;
  stop?: string[];
  stopTokenId?: number[];
  extraBody?: string;
}

export interface ServerBenchmarkOptions
  extends ServerOptions,
    DatasetOptions,
    VerifyOptions,
    Pick<LoadOptions, "maxTokens"> {
  dataset?: string;
  prompt?: string;
  inputsPerRequest?: number;
}

export interface EngineBenchmarkOptions extends DatasetOptions, SamplingOptions, VerifyOptions {
  dataset: string;
  streamOutput?: boolean;
  /** The runs may use a file's records more than once, so each use gets a new prefix, as it does on a server. */
  reusesRecords?: boolean;
}
