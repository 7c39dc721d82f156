import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { MetricsSampler } from "../../src/bench/server-metrics.ts";

beforeEach(() => void vi.useFakeTimers({ now: 0 }));
afterEach(() => void vi.useRealTimers());

/** The first page is read before the run, the last after it, and the rest on the way. */
async function metricsOf(pages) {
  let reads = 0;
  const sampler = await MetricsSampler.start(async () => pages[reads++] ?? Promise.reject(new Error("down")));
  await vi.advanceTimersByTimeAsync(500 * (pages.length - 2));
  return sampler?.stop();
}

const vllm = (waiting, preemptions) => `# HELP vllm:num_requests_waiting Number of requests waiting.
vllm:num_requests_waiting{engine="0",model_name="a} b"} ${waiting}.0
vllm:num_requests_waiting{engine="1",model_name="a} b"} 1.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 99
vllm:kv_cache_usage_perc{engine="0"} 2.5e-1
vllm:kv_cache_usage_perc{engine="1"} 0.5\r
vllm:num_preemptions_total ${preemptions} 1767225600000`;

test("engines add up, and counters count from the run's start, through a missed sample", async () => {
  expect(await metricsOf([vllm(50, 100), vllm(3, 102), undefined, vllm(9, 102), vllm(0, 107)])).toEqual({
    samples: 2,
    waiting: { mean: 7, max: 10 },
    running: null,
    cacheUse: { mean: 0.5, max: 0.5 },
    preemptions: 7,
    prefixCache: null,
    series: { atMs: [500, 1500], waiting: [4, 10], running: [null, null], cacheUse: [0.5, 0.5] },
  });
});

const replica = (preemptions, hits, more = "") =>
  `vllm:num_preemptions_total ${preemptions}\nvllm:prefix_cache_hits_total ${hits}\nvllm:prefix_cache_queries_total ${2 * hits}\n${more}`;

test.each([
  ["in turns", [replica(0, 10), replica(7, 500_000), replica(0, 10), replica(7, 500_000)]],
  ["by their start times", [0, 1].map((at) => replica(7 * at, 10 + at, `process_start_time_seconds ${1e9 + 60 * at}`))],
])("the counters of two replicas behind one URL are not used: seen %s", async (_, pages) => {
  expect(await metricsOf(pages)).toMatchObject({ preemptions: null, prefixCache: null, countersFell: true });
});

test("a run with no sample between its first and last reads again, to see whether the counters fall", async () => {
  let reads = 0;
  const sampler = await MetricsSampler.start(async () => (reads++ % 2 ? replica(21, 1_500_000) : replica(0, 10)));
  expect(await sampler.stop()).toMatchObject({ preemptions: null, prefixCache: null, countersFell: true });
});

test.each([
  'sglang:num_running_reqs{tp_rank="0"} 3.0',
  "lmdeploy:num_requests_running 3",
  "llamacpp:requests_processing 3",
  "tgi_batch_current_size 3",
  'nv_trt_llm_request_metrics{request_type="max"} 64\nnv_trt_llm_request_metrics{model="m",request_type="scheduled"} 3',
])("running requests are read from %j", async (page) => {
  expect((await metricsOf([page, page, page])).running).toEqual({ mean: 3, max: 3 });
});

test("a page with no known name, or none at all, gives nothing", async () => {
  for (const page of ["<html>", undefined]) expect(await metricsOf([page, page])).toBeUndefined();
});

test("a long run's series is thinned evenly", async () => {
  const { samples, series } = await metricsOf(Array(1502).fill("tgi_queue_size 1"));
  expect([samples, series.atMs]).toEqual([1500, Array.from({ length: 375 }, (_, at) => 500 + 2000 * at)]);
});
