// A point must not pay for the one before. A client that gave up on a request can't know that the server did.
import { setTimeout as sleep } from "node:timers/promises";
import { MetricsSampler } from "../../bench/server-metrics.ts";
import { counted } from "../../bench/words.ts";
import { log } from "../log.ts";
import { type MeasureFlags, measure, wasInterrupted } from "../measure/measure.ts";
import type { ServerSubject } from "../measure/server-subject.ts";
import type { ProgressDisplay } from "../progress-display.ts";

const POLL_MS = 100;
/** A count that has not fallen for this long is other people's work. */
const PATIENCE_MS = 15_000;
const PROBES = 3;

/** Waits until the server's metrics, if it has them, count no request. */
export async function untilIdle(server: ServerSubject, display: ProgressDisplay): Promise<void> {
  const sampler = await MetricsSampler.start(server.readMetrics, POLL_MS);
  if (!sampler) return;
  const drained = display.begin("Waiting for the server to drain");
  const open = () => (sampler.latest.running ?? 0) + (sampler.latest.waiting ?? 0);
  let fewest = { count: Number.POSITIVE_INFINITY, sinceMs: performance.now() };
  while (open() > 0 && !wasInterrupted() && performance.now() - fewest.sinceMs < PATIENCE_MS) {
    if (open() < fewest.count) fewest = { count: open(), sinceMs: performance.now() };
    await sleep(POLL_MS);
  }
  await sampler.stop();
  drained();
  if (open() > 0 && !wasInterrupted())
    log.warn(`The server is still busy with ${counted(open(), "request")}, which the next point shares it with.`);
}

/**
 * After failures: a lone request waits behind whatever was left, and shows whether the server still works.
 * If it doesn't, every later load would seem too high.
 */
export async function requireRecovery(
  server: ServerSubject,
  { maxTokens, seed }: MeasureFlags,
  display: ProgressDisplay,
) {
  const lone = { concurrency: 1, numPrompts: 1, warmup: 0, maxErrorRate: 0, maxTokens, seed };
  for (let probe = 1; ; probe++) {
    const { report } = await measure(server, lone, { display });
    if (report.interrupted || report.requests.completed > 0) return;
    if (probe === PROBES) {
      throw new Error(
        `The server no longer answers even a lone request, so the sweep ends. ${report.findings[0]?.message ?? ""}`,
      );
    }
    await sleep(probe * 1000);
  }
}
