"""Feeds llmbench's records to another benchmark's own code. Usage: definitions_peer.py TOOL RECORDS"""

import contextlib
import json
import sys

import numpy as np

tool, path = sys.argv[1:]
with open(path) as file:
    records = [json.loads(line) for line in file]
# None of these tools fails an answer for its length as it arrives.
answered = [r for r in records if r["outcome"] == "completed" or r["error"]["cause"] == "short-output"]
start_s = min(r["sentMs"] for r in records) / 1000
end_s = max(r["endMs"] for r in records) / 1000


def summary(mean, p50, p99, scale=1):
    return {"mean": float(mean) * scale, "p50": float(p50) * scale, "p99": float(p99) * scale}


def vllm():
    from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
    from vllm.benchmarks.serve import calculate_metrics

    outputs = [RequestFuncOutput(success=False) for _ in range(len(records) - len(answered))]
    for r in answered:
        times = (np.array(r["chunksMs"]) - r["sentMs"]) / 1000
        outputs.append(
            RequestFuncOutput(
                success=True,
                start_time=r["sentMs"] / 1000,
                ttft=times[0],
                itl=list(np.diff(times)),
                latency=times[-1],
                output_tokens=r["outputTokens"],
            )
        )
    metrics, _ = calculate_metrics([], outputs, end_s - start_s, None, [99], {})

    def of(name):
        [(_, p99)] = getattr(metrics, f"percentiles_{name}_ms")
        return summary(getattr(metrics, f"mean_{name}_ms"), getattr(metrics, f"median_{name}_ms"), p99)

    return metrics.request_throughput, metrics.output_throughput, *map(of, ["ttft", "tpot", "itl", "e2el"])


def lmdeploy():
    from importlib.util import find_spec
    from runpy import run_path

    # The package itself needs PyTorch, and this file only numpy.
    module = run_path(f"{find_spec('lmdeploy').submodule_search_locations[0]}/profiler.py")
    profiler = module["Profiler"](True, [50, 99])
    for r in answered:
        session = profiler.new_session(r["inputTokens"], r["askedTokens"])
        session.ts = [r["sentMs"], *r["chunksMs"]]
        session.ns = list(np.linspace(0, r["outputTokens"], len(session.ts)))
        session.finish(session.SUCCESS)
    profiler.elapsed_time = end_s - start_s
    profiler.compute_metrics()

    def of(name):
        return summary(getattr(profiler, f"{name}_mean"), *getattr(profiler, f"{name}_stat"))

    return profiler.rps, profiler.output_throughput, *map(of, ["ttft", "tpot", "itls", "e2e"])


def guidellm():
    from guidellm.schemas import DistributionSummary, GenerativeRequestStats, RequestInfo, RequestTimings, UsageMetrics

    def stats(r):
        timings = RequestTimings(
            request_start=r["sentMs"] / 1000,
            first_token_iteration=r["chunksMs"][0] / 1000,
            last_token_iteration=r["chunksMs"][-1] / 1000,
            token_iterations=len(r["chunksMs"]),
            request_end=r["endMs"] / 1000,
            resolve_end=r["endMs"] / 1000,
        )
        return GenerativeRequestStats(
            request_id=str(r["index"]),
            info=RequestInfo(timings=timings),
            input_metrics=UsageMetrics(text_tokens=r["inputTokens"]),
            output_metrics=UsageMetrics(text_tokens=r["outputTokens"]),
        )

    requests = [stats(r) for r in answered]

    def rate(events):
        return DistributionSummary.rate_distribution_from_timings(events, start_time=start_s, end_time=end_s).mean

    def of(values, scale=1):
        result = DistributionSummary.from_values(values)
        return summary(result.mean, result.percentiles.p50, result.percentiles.p99, scale)

    # The weights are those of GenerativeMetrics.compile, which needs a whole live benchmark.
    return (
        rate([r.request_end_time for r in requests]),
        rate([timing for r in requests for timing in r.output_tokens_timings]),
        of([r.time_to_first_token_ms for r in requests]),
        of([(r.time_per_output_token_ms, r.output_tokens) for r in requests]),
        of([(r.inter_token_latency_ms or 0, r.output_tokens - 1) for r in requests]),
        of([r.request_latency for r in requests], 1000),
    )


def aiperf():
    from aiperf.common.exceptions import NoMetricValue
    from aiperf.common.models import ParsedResponse, ParsedResponseRecord, RequestRecord, TextResponseData
    from aiperf.common.models.record_models import TokenCounts
    from aiperf.metrics import MetricRegistry
    from aiperf.metrics.metric_dicts import MetricRecordDict, MetricResultsDict, metric_result_from_array

    def ns(ms):
        return round(ms * 1e6) + 1

    ttft, latency, tokens, itl = "time_to_first_token", "request_latency", "output_sequence_length", "inter_token_latency"
    first, last = "min_request_timestamp", "max_response_timestamp"
    values = {tag: [] for tag in [ttft, latency, tokens, itl, first, last]}
    for r in answered:
        sent = ns(r["sentMs"])
        record = ParsedResponseRecord(
            request=RequestRecord(timestamp_ns=sent, start_perf_ns=sent, end_perf_ns=ns(r["endMs"])),
            responses=[ParsedResponse(perf_ns=ns(ms), data=TextResponseData(text="x")) for ms in r["chunksMs"]],
            token_counts=TokenCounts(input=r["inputTokens"], output=r["outputTokens"]),
        )
        known = MetricRecordDict()
        for tag in values:
            with contextlib.suppress(NoMetricValue):
                known[tag] = MetricRegistry.get_instance(tag).parse_record(record, known)
                values[tag].append(known[tag])

    totals = MetricResultsDict(
        {first: min(values[first]), last: max(values[last]), "request_count": len(answered), "total_osl": sum(values[tokens])}
    )
    for tag in ["benchmark_duration", "request_throughput", "output_token_throughput"]:
        totals[tag] = MetricRegistry.get_instance(tag).derive_value(totals)

    def of(tag):
        array = np.array(values[tag], dtype=float)
        result = metric_result_from_array(tag, tag, "ns", array, array.sum())
        return summary(result.avg, result.p50, result.p99, 1e-6)

    return totals["request_throughput"], totals["output_token_throughput"], of(ttft), None, of(itl), of(latency)


with contextlib.redirect_stdout(sys.stderr):
    figures = globals()[tool]()
print(json.dumps(dict(zip(["rps", "outputTokensPerS", "ttftMs", "tpotMs", "itlMs", "e2eMs"], figures))))
