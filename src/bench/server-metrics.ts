import { setTimeout as sleep } from "node:timers/promises";
import { matchSeries } from "./prometheus.ts";

/** A gauge over the samples taken during a run. */
export interface Gauge {
  mean: number;
  max: number;
}

/** The gauges through a run, thinned as it grows. `atMs` is Unix time. */
export type GaugeSeries = { atMs: number[] } & Record<(typeof GAUGES)[number], (number | null)[]>;

/** What a server's Prometheus page said over a run. What it does not publish is null. */
export interface ServerMetrics {
  samples: number;
  waiting: Gauge | null;
  running: Gauge | null;
  /** From 0 to 1. */
  cacheUse: Gauge | null;
  preemptions: number | null;
  /** In prompt tokens. */
  prefixCache: { hits: number; queries: number } | null;
  /** The page has counters of prefix cache queries, and they did not move. */
  prefixCacheOff?: boolean;
  /** Given where the server drafted tokens. `acceptedLength` is the tokens that a step yields, the bonus token included. */
  speculation?: { acceptanceRate: number | null; acceptedLength: number | null };
  /** A counter fell or the start time changed, so the samples are not all from one process. None is used. */
  countersFell?: boolean;
  series: GaugeSeries;
}

const GAUGES = ["waiting", "running", "cacheUse"] as const;
/** SGLang gives its acceptance as gauges over its last few steps, and leaves them at 0 until it has drafted. */
const DRAFT_GAUGES = ["acceptanceRate", "acceptedLength"] as const;
const COUNTERS = ["preemptions", "paused", "hits", "queries", "drafts", "draftTokens", "acceptedTokens"] as const;

/** For each quantity, the first name that the page has is used. Text after a space is a required label. */
const NAMES = {
  waiting: [
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "lmdeploy:num_requests_waiting",
    "llamacpp:requests_deferred",
    "tgi_queue_size",
    "trtllm_num_requests_waiting",
    // Requests held in front of TensorRT-LLM, as by too few BLS instances, show only in the first of these.
    "nv_inference_pending_request_count",
    'nv_trt_llm_request_metrics request_type="waiting"',
  ],
  running: [
    "vllm:num_requests_running",
    "sglang:num_running_reqs",
    "lmdeploy:num_requests_running",
    "llamacpp:requests_processing",
    "tgi_batch_current_size",
    "trtllm_num_requests_running",
    'nv_trt_llm_request_metrics request_type="scheduled"',
  ],
  cacheUse: [
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "lmdeploy:gpu_cache_usage_perc",
    "llamacpp:kv_cache_usage_ratio",
    "trtllm_kv_cache_utilization",
    'nv_trt_llm_kv_cache_block_metrics kv_cache_block_type="fraction"',
  ],
  preemptions: ["vllm:num_preemptions_total", "sglang:num_retracted_requests_total"],
  paused: [
    "trtllm_num_paused_requests",
    'nv_trt_llm_inflight_batcher_metrics inflight_batcher_specific_metric="paused_requests"',
  ],
  startTime: ["process_start_time_seconds"],
  hits: [
    "vllm:prefix_cache_hits_total",
    "vllm:gpu_prefix_cache_hits_total",
    "sglang:cached_tokens_total",
    "lmdeploy:cached_tokens_total",
  ],
  queries: [
    "vllm:prefix_cache_queries_total",
    "vllm:gpu_prefix_cache_queries_total",
    "sglang:prompt_tokens_total",
    "lmdeploy:prompt_tokens_total",
  ],
  drafts: ["vllm:spec_decode_num_drafts_total", "llamacpp:spec_decode_num_drafts_total"],
  draftTokens: ["vllm:spec_decode_num_draft_tokens_total", "llamacpp:spec_decode_num_draft_tokens_total"],
  acceptedTokens: ["vllm:spec_decode_num_accepted_tokens_total", "llamacpp:spec_decode_num_accepted_tokens_total"],
  acceptanceRate: ["sglang:spec_accept_rate"],
  acceptedLength: ["sglang:spec_accept_length"],
};

type Quantity = keyof typeof NAMES;
type Reading = Partial<Record<Quantity, number>>;

const readSeries = matchSeries(Object.values(NAMES).flatMap((names) => names.map((name) => name.replace(/ .*/, ""))));

/** A series is one engine or model. Counts add up, and the fullest cache is the one that matters. */
function combineSeries(quantity: Quantity, values: number[]): number {
  if (quantity === "cacheUse") return Math.max(...values);
  const total = values.reduce((a, b) => a + b);
  const isRatio = DRAFT_GAUGES.some((gauge) => gauge === quantity);
  return isRatio ? total / (values.filter(Boolean).length || 1) : total;
}

function parseMetricsPage(page: string): Reading {
  const series = readSeries(page);
  const reading: Reading = {};
  for (const quantity of Object.keys(NAMES) as Quantity[]) {
    for (const name of NAMES[quantity]) {
      const [family, label = ""] = name.split(" ");
      const values = series
        .filter((each) => each.family === family && each.labels.includes(label))
        .map(({ value }) => value);
      if (values.length === 0) continue;
      reading[quantity] ??= combineSeries(quantity, values);
    }
  }
  return reading;
}

/** Gives the page's text. It may reject, or give undefined, where the page can't be had. */
export type MetricsReader = () => Promise<string | undefined>;

const SAMPLE_EVERY_MS = 500;
const FINAL_WAIT_MS = 2000;
/** A short run may have seen one replica first and another last. So many more reads would show a fall. */
const CONFIRMING_READS = 8;
const MAX_POINTS = 600;

/** Samples a server's Prometheus page through a run. A server that fails to answer only leaves fewer samples. */
export class MetricsSampler {
  readonly #read: MetricsReader;
  readonly #timer: NodeJS.Timeout;
  readonly #gauges = new Map<Quantity, { sum: number; count: number; max: number }>();
  readonly #growth: Reading = {};
  #points: (Reading & { atMs: number })[] = [];
  #samplesPerPoint = 1;
  #latest: Reading;
  #samples = 0;
  #reading = false;
  #countersFell = false;
  #updating: Promise<unknown> = Promise.resolve();

  /** Undefined where the page is absent, or has no name that is known here. Start it after the warm-up. */
  static async start(read: MetricsReader, everyMs = SAMPLE_EVERY_MS): Promise<MetricsSampler | undefined> {
    const first = parseMetricsPage((await read().catch(() => undefined)) ?? "");
    return Object.keys(first).some((name) => name !== "startTime")
      ? new MetricsSampler(read, first, everyMs)
      : undefined;
  }

  private constructor(read: MetricsReader, first: Reading, everyMs: number) {
    this.#read = read;
    this.#latest = first;
    this.#timer = setInterval(() => void this.#sample(), everyMs).unref();
  }

  /** The newest values, for live metrics. */
  get latest(): Pick<Reading, "waiting" | "running" | "cacheUse"> {
    return this.#latest;
  }

  async stop(): Promise<ServerMetrics> {
    clearInterval(this.#timer);
    await Promise.race([this.#readFinal(), sleep(FINAL_WAIT_MS, undefined, { ref: false })]);
    const gauge = (quantity: Quantity) => {
      const seen = this.#gauges.get(quantity);
      return seen ? { mean: seen.sum / seen.count, max: seen.max } : null;
    };
    const line = (quantity: Quantity) => this.#points.map((point) => point[quantity] ?? null);
    const atMs = this.#points.map((point) => point.atMs);
    const growth: Reading = this.#countersFell ? {} : this.#growth;
    const { preemptions, paused, hits, queries, drafts, draftTokens, acceptedTokens = 0 } = growth;
    const acceptanceRate = draftTokens ? acceptedTokens / draftTokens : (gauge("acceptanceRate")?.mean ?? null);
    const acceptedLength = drafts ? 1 + acceptedTokens / drafts : (gauge("acceptedLength")?.mean ?? null);
    return {
      samples: this.#samples,
      waiting: gauge("waiting"),
      running: gauge("running"),
      cacheUse: gauge("cacheUse"),
      preemptions: preemptions ?? paused ?? null,
      prefixCache: hits !== undefined && queries ? { hits, queries } : null,
      ...(hits === 0 && queries === 0 && { prefixCacheOff: true }),
      ...((acceptanceRate ?? acceptedLength) !== null && { speculation: { acceptanceRate, acceptedLength } }),
      ...(this.#countersFell && { countersFell: true }),
      series: { atMs, waiting: line("waiting"), running: line("running"), cacheUse: line("cacheUse") },
    };
  }

  async #readFinal(): Promise<void> {
    // A sample that was overtaken by a later read would look like a fall.
    await this.#updating;
    for (let read = 0; read <= CONFIRMING_READS; read++) {
      const reading = await this.#update();
      if (!reading || this.#countersFell || !(this.#growth.preemptions || this.#growth.hits)) return;
    }
  }

  async #sample(): Promise<void> {
    if (this.#reading) return;
    this.#reading = true;
    const updating = this.#update();
    this.#updating = updating;
    const reading = await updating;
    this.#reading = false;
    if (!reading) return;
    if (this.#samples++ % this.#samplesPerPoint === 0) this.#points.push({ ...reading, atMs: Date.now() });
    if (this.#points.length === MAX_POINTS) {
      this.#points = this.#points.filter((_, at) => at % 2 === 0);
      this.#samplesPerPoint *= 2;
    }
    for (const quantity of [...GAUGES, ...DRAFT_GAUGES.filter((each) => reading[each])]) {
      const value = reading[quantity];
      if (value === undefined) continue;
      const { sum = 0, count = 0, max = 0 } = this.#gauges.get(quantity) ?? {};
      this.#gauges.set(quantity, { sum: sum + value, count: count + 1, max: Math.max(max, value) });
    }
  }

  async #update(): Promise<Reading | undefined> {
    const page = await this.#read().catch(() => undefined);
    if (page === undefined) return undefined;
    const reading = parseMetricsPage(page);
    for (const quantity of COUNTERS) {
      const value = reading[quantity];
      if (value === undefined) continue;
      const rise = value - (this.#latest[quantity] ?? 0);
      // `paused` is a gauge, whose rises stand for preemptions.
      if (rise < 0 && quantity !== "paused") this.#countersFell = true;
      this.#growth[quantity] = (this.#growth[quantity] ?? 0) + Math.max(0, rise);
    }
    // The start time is computed from the boot time, which moves a little when the clock is adjusted.
    if (Math.abs(Number(reading.startTime) - Number(this.#latest.startTime)) > 2) this.#countersFell = true;
    this.#latest = { ...this.#latest, ...reading };
    return reading;
  }
}
