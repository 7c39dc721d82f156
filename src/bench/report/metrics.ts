import type { RequestRecord, TokenCounts } from "../record.ts";
import { isOneUncountedChunk } from "./delivery.ts";
import { LatencySamples } from "./latencies.ts";
import { type Distribution, Samples } from "./samples.ts";
import { DEFAULT_SLOW_AFTER_MS, FASTGEN_SPEEDS, fastGenSpeed, meetsSlo, type Slo } from "./slo.ts";
import { Level, type Timeline } from "./timeline.ts";
import { TrafficAccumulator, type TrafficMetrics } from "./traffic.ts";

export interface MetricsOptions {
  slo?: Slo | undefined;
  /** A completed request that took longer counts as slow. */
  slowAfterMs?: number | undefined;
}

export type TokenSource = TokenCounts["tokenSource"] | NonNullable<TokenCounts["inputSource"]>;
/** How many completed requests each source counted. */
export type Sources = Partial<Record<TokenSource, number>>;

/** The requests that met some SLO: how many a second, and their share of those that completed or failed. */
export interface Attainment {
  rps: number;
  share: number;
}

/** A metric with nothing to rest on is null, never zero. */
export interface Metrics extends TrafficMetrics {
  requests: { sent: number; completed: number; failed: number; interrupted: number; cancelled?: number };
  /** Of completed requests. `cached` is the part of `input` that came from a prefix cache. */
  tokens: { input: number; output: number; cached: number };
  tokenSources: { input: Sources; output: Sources };
  meanOutputTokens: number | null;
  durationS: number;
  rps: number | null;
  outputTokensPerS: number | null;
  totalTokensPerS: number | null;
  /** The speed at which the median answer streamed: 1 / TPOT. */
  outputTokensPerSPerUser: number | null;
  /** Of the requests that completed or failed. Timeouts are among the errors. */
  shares: { error: number; timeout: number; slow: number } | null;
  slowAfterS: number;
  inFlight: { mean: number; peak: number } | null;
  goodput: (Attainment & { slo: Slo }) | null;
  effectiveThroughput: (Attainment & { tokensPerS: number })[] | null;
  ttftMs: Distribution | null;
  tpotMs: Distribution | null;
  itlMs: Distribution | null;
  e2eMs: Distribution | null;
  connectMs: Distribution | null;
  /** What this client's own lateness added to each wait for a first chunk, by its own estimate. */
  clientLagMs: Distribution | null;
  /** False once some latency has too many samples to keep. Its percentiles are then within 0.05%. */
  exactPercentiles: boolean;
}

function estimateClientLag({ lag, run, dueMs, sentMs }: RequestRecord): number | undefined {
  // Lateness in sending is in the latency only as far as the request left after it was due.
  if (lag) return Math.min(lag.sendMs, sentMs - dueMs) + lag.firstReadMs;
  return run.concurrency === 0 ? sentMs - dueMs : undefined;
}

export class MetricsAccumulator {
  readonly #slo: Slo | undefined;
  readonly #slowAfterMs: number;
  readonly #inFlight: Level;
  readonly #requests: Metrics["requests"] = { sent: 0, completed: 0, failed: 0, interrupted: 0 };
  readonly #tokens = { input: 0, output: 0, cached: 0 };
  readonly #sources: Metrics["tokenSources"] = { input: {}, output: {} };
  readonly #counts = { timedOut: 0, slow: 0, good: 0, streamed: 0, generated: 0, uncounted: 0 };
  readonly #effective = FASTGEN_SPEEDS.map((tokensPerS) => ({ tokensPerS, count: 0 }));
  readonly #latencies = new LatencySamples();
  readonly #traffic = new TrafficAccumulator();
  readonly #connect = new Samples();
  readonly #clientLag = new Samples();
  #startMs = Number.POSITIVE_INFINITY;
  #endMs = Number.NEGATIVE_INFINITY;
  #inFlightMs = 0;

  constructor(timeline: Timeline, { slo, slowAfterMs = DEFAULT_SLOW_AFTER_MS }: MetricsOptions) {
    this.#slo = slo;
    this.#slowAfterMs = slowAfterMs;
    this.#inFlight = new Level(timeline);
  }

  add(record: RequestRecord): void {
    this.#requests.sent++;
    this.#requests[record.outcome] = (this.#requests[record.outcome] ?? 0) + 1;
    this.#startMs = Math.min(this.#startMs, record.dueMs);
    this.#endMs = Math.max(this.#endMs, record.endMs);
    this.#inFlight.add(record.sentMs, record.endMs);
    this.#inFlightMs += record.endMs - record.sentMs;
    if (record.outcome === "failed" && (record.error.timedOut || record.error.cause === "timeout"))
      this.#counts.timedOut++;
    if (record.outcome !== "completed") return;
    this.#addTokens(record);
    if (record.inputs === undefined) this.#counts.generated++;
    if (record.uncounted || isOneUncountedChunk(record)) this.#counts.uncounted++;
    this.#addLatencies(record);
  }

  metrics(): Metrics {
    const { sent, completed, failed } = this.#requests;
    const { input, output } = this.#tokens;
    const { timedOut, slow, good, streamed, generated, uncounted } = this.#counts;
    const { ttft, tpot, itl, e2e } = this.#latencies;
    const ended = completed + failed;
    const durationMs = sent > 0 ? this.#endMs - this.#startMs : 0;
    const durationS = durationMs / 1000;
    const hasRates = completed > 0 && durationS > 0;
    const perSecond = (count: number) => (hasRates ? count / durationS : null);
    const attainment = (count: number) => ({ rps: count / durationS, share: count / ended });
    const knowsOutput = uncounted < generated / 2;
    const lacksTpot = this.#slo?.tpotMs !== undefined && tpot.count === 0;
    return {
      requests: { ...this.#requests },
      tokens: { ...this.#tokens },
      tokenSources: structuredClone(this.#sources),
      meanOutputTokens: knowsOutput ? output / generated : null,
      durationS,
      rps: perSecond(completed),
      outputTokensPerS: knowsOutput ? perSecond(output) : null,
      totalTokensPerS: knowsOutput || generated === 0 ? perSecond(input + output) : null,
      outputTokensPerSPerUser: tpot.quantile(0.5) > 0 ? 1000 / tpot.quantile(0.5) : null,
      shares: ended > 0 ? { error: failed / ended, timeout: timedOut / ended, slow: slow / ended } : null,
      slowAfterS: this.#slowAfterMs / 1000,
      inFlight:
        durationMs > 0 ? { mean: this.#inFlightMs / durationMs, peak: Math.max(1, this.#inFlight.read().peak) } : null,
      goodput: hasRates && this.#slo ? { slo: this.#slo, ...attainment(lacksTpot ? 0 : good) } : null,
      effectiveThroughput:
        hasRates && streamed > 0
          ? this.#effective.map(({ tokensPerS, count }) => ({ tokensPerS, ...attainment(count) }))
          : null,
      ttftMs: ttft.distribution(),
      tpotMs: tpot.distribution(),
      itlMs: itl.distribution(),
      e2eMs: e2e.distribution(),
      connectMs: this.#connect.distribution(),
      clientLagMs: this.#clientLag.distribution(),
      exactPercentiles: itl.exact && e2e.exact,
      ...this.#traffic.metrics(durationS),
    };
  }

  #addTokens({ inputTokens, outputTokens, cachedTokens = 0, tokenSource, inputSource, inputs }: RequestRecord): void {
    this.#tokens.input += inputTokens;
    this.#tokens.output += outputTokens;
    this.#tokens.cached += cachedTokens;
    const { input, output } = this.#sources;
    input[inputSource ?? tokenSource] = (input[inputSource ?? tokenSource] ?? 0) + 1;
    if (inputs === undefined) output[tokenSource] = (output[tokenSource] ?? 0) + 1;
  }

  #addLatencies(record: RequestRecord): void {
    const { connectMs } = record;
    const latencies = this.#latencies.add(record);
    this.#traffic.add(record, latencies);
    const lagMs = estimateClientLag(record);
    if (connectMs !== undefined) this.#connect.add(connectMs);
    if (lagMs !== undefined) this.#clientLag.add(lagMs);
    if (latencies.e2eMs > this.#slowAfterMs) this.#counts.slow++;
    if (this.#slo && meetsSlo(latencies, record.outputTokens, this.#slo)) this.#counts.good++;
    if (latencies.ttftMs === undefined) return;

    this.#counts.streamed++;
    const speed = fastGenSpeed(record);
    for (const level of this.#effective) if (speed > level.tokensPerS) level.count++;
  }
}
