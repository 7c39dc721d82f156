import { Counter, Gauge, Histogram, Registry } from "prom-client";
import type { Engine } from "../engine/engine.ts";
import type { RequestResult } from "../engine/output-processor.ts";
import type { ApiErrorKind } from "./api-error.ts";

/** 1, 2 and 5 times each power of ten, from `low` to `high`. */
function buckets(low: number, high: number): number[] {
  const all = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((digit) => Number(`${digit}e${power - 3}`)));
  return all.flat().filter((bound) => bound >= low && bound <= high);
}

/** Records the latencies of one sequence, counted from its request's arrival. */
interface SequenceMetrics {
  onScheduled(timeMs: number): void;
  onToken(timeMs: number): void;
  onFinished(result: RequestResult): void;
}

/** The server's Prometheus metrics, under vLLM's names. As in vLLM, each choice of a request counts as a request. */
export class Metrics {
  readonly registry = new Registry();
  readonly #seconds;
  readonly #promptSizes;
  readonly #outputSizes;
  readonly #longestOutputs;
  readonly #finishes;
  readonly #errors;
  #promptTokens = 0;

  constructor(engine: Engine, modelName: string, openSequences: () => number) {
    const { blockSize, blockCount, prefixCacheTokens, sessionLen } = engine.info;
    const registers = [this.registry];
    this.registry.setDefaultLabels({ model_name: modelName, engine: "0" });

    const gauge = (name: string, help: string, read: () => number) => {
      const metric: Gauge = new Gauge({ name, help, registers, collect: () => metric.set(read()) });
    };
    const running = () => engine.lastStats?.running ?? 0;
    const cacheUse = () => (engine.lastStats?.heldBlocks ?? 0) / blockCount;
    gauge("vllm:num_requests_running", "Requests in the batch.", running);
    gauge("vllm:num_requests_waiting", "Requests accepted and not in the batch.", () => openSequences() - running());
    gauge("vllm:kv_cache_usage_perc", "The share of the cache that requests hold, from 0 to 1.", cacheUse);
    gauge("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", cacheUse);
    const cache = {
      block_size: blockSize,
      num_gpu_blocks: blockCount,
      enable_prefix_caching: prefixCacheTokens > 0 ? "True" : "False",
    };
    const labelNames = Object.keys(cache);
    new Gauge({ name: "vllm:cache_config_info", help: "The cache's settings.", labelNames, registers }).set(cache, 1);

    const counter = (name: string, help: string, read: () => number | undefined) => {
      const collect = () => {
        metric.reset();
        metric.inc(read() ?? 0);
      };
      const metric: Counter = new Counter({ name, help, registers, collect });
    };
    counter("vllm:prompt_tokens_total", "Prompt tokens of the requests that have started.", () => this.#promptTokens);
    counter("vllm:generation_tokens_total", "Tokens generated.", () => engine.lastStats?.outputTokens);
    counter(
      "vllm:num_preemptions_total",
      "Times that a request gave up its cache.",
      () => engine.lastStats?.preemptions,
    );
    counter(
      "vllm:prefix_cache_queries_total",
      "Prompt tokens looked up in the prefix cache.",
      () => this.#promptTokens,
    );
    counter(
      "vllm:prefix_cache_hits_total",
      "Prompt tokens found in the prefix cache.",
      () => engine.lastStats?.prefixHitTokens,
    );

    gauge("process_resident_memory_bytes", "Memory in use.", process.memoryUsage.rss);
    counter("process_cpu_seconds_total", "Processor time, of all threads.", () => {
      const { user, system } = process.cpuUsage();
      return (user + system) / 1e6;
    });

    const histogram = (name: string, help: string, low: number, high: number) =>
      new Histogram({ name: `vllm:${name}`, help, registers, buckets: buckets(low, high) });
    const seconds = (name: string, help: string) => histogram(`${name}_seconds`, help, 0.001, 5000);
    this.#seconds = {
      ttft: seconds("time_to_first_token", "From arrival to the first token."),
      itl: seconds("inter_token_latency", "From each token to the next."),
      itlOldName: seconds("time_per_output_token", "The older name of vllm:inter_token_latency_seconds."),
      tpot: seconds("request_time_per_output_token", "A request's mean time for a token after its first."),
      e2e: seconds("e2e_request_latency", "From arrival to the end."),
      queue: seconds("request_queue_time", "From arrival to joining the batch."),
      prefill: seconds("request_prefill_time", "From joining the batch to the first token."),
      decode: seconds("request_decode_time", "From the first token to the last."),
      inference: seconds("request_inference_time", "From joining the batch to the last token."),
    };
    this.#promptSizes = histogram("request_prompt_tokens", "A request's prompt tokens.", 1, sessionLen);
    this.#outputSizes = histogram("request_generation_tokens", "A request's output tokens.", 1, sessionLen);
    this.#longestOutputs = histogram("request_max_num_generation_tokens", "A request's longest choice.", 1, sessionLen);
    this.#finishes = new Counter({
      name: "vllm:request_success_total",
      help: "Requests that the engine has ended.",
      labelNames: ["finished_reason"],
      registers,
    });
    for (const reason of ["stop", "length", "abort", "error"]) this.#finishes.inc({ finished_reason: reason }, 0);
    this.#errors = new Counter({
      name: "llmbench:requests_refused_total",
      help: "Requests that got an error, or whose client disconnected.",
      labelNames: ["reason"],
      registers,
    });
  }

  recordCompletion(results: readonly RequestResult[]): void {
    this.#longestOutputs.observe(Math.max(...results.map(({ outputTokens }) => outputTokens)));
  }

  recordError(reason: ApiErrorKind): void {
    this.#errors.inc({ reason });
  }

  trackSequence(arrivedMs: number, promptTokens: number): SequenceMetrics {
    const { ttft, itl, itlOldName, tpot, e2e, queue, prefill, decode, inference } = this.#seconds;
    const observe = (histogram: Histogram, ms: number) => histogram.observe(Math.max(0, ms) / 1000);
    let startedMs = arrivedMs;
    let lastMs: number | undefined;
    return {
      onScheduled: (timeMs) => {
        startedMs = timeMs;
        this.#promptTokens += promptTokens;
        observe(queue, timeMs - arrivedMs);
      },
      onToken: (timeMs) => {
        if (lastMs === undefined) {
          observe(ttft, timeMs - arrivedMs);
        } else {
          observe(itl, timeMs - lastMs);
          observe(itlOldName, timeMs - lastMs);
        }
        lastMs = timeMs;
      },
      onFinished: ({ finishReason, outputTokens, tokenTimesMs }) => {
        this.#finishes.inc({ finished_reason: finishReason === "aborted" ? "abort" : finishReason });
        const [first, last] = [tokenTimesMs[0], tokenTimesMs.at(-1)];
        if (finishReason === "aborted" || finishReason === "error" || first === undefined || last === undefined) return;
        observe(e2e, last - arrivedMs);
        observe(prefill, first - startedMs);
        observe(decode, last - first);
        observe(inference, last - startedMs);
        if (outputTokens > 1) observe(tpot, (last - first) / (outputTokens - 1));
        this.#promptSizes.observe(promptTokens);
        this.#outputSizes.observe(outputTokens);
      },
    };
  }
}
