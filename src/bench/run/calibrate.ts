// Measures this client's own error, by running it against a mock server whose timing is known.
import { type Calibration, computeCalibration, type KnownTiming, type MockLateness } from "../report/calibration.ts";
import type { Monitor } from "./monitor.ts";
import { runBenchmark } from "./run.ts";
import { openServerBenchmark } from "./server.ts";

export interface CalibrateOptions {
  concurrency: number[];
  tokens: number;
  stagger?: number;
  workers?: number;
}

interface TimedMock {
  url: string;
  /** `lateness` covers the time since the last call. */
  takeStats(): Promise<{ lateness: MockLateness }>;
}

/** The defaults of `stress`, except for the timeout. */
const SERVER = { keepAlive: true, stream: true, ignoreEos: true, shuffle: true, cacheBust: true, timeout: 120 };
const RUN = { warmup: 0, seed: 0, maxErrorRate: 0 };

/** Yields a row for each concurrency. Ctrl-C ends it early, without the row that was cut short. */
export async function* calibrate(
  mock: TimedMock,
  truth: KnownTiming,
  { concurrency: levels, tokens: maxTokens, stagger, workers }: CalibrateOptions,
  monitor: Monitor,
): AsyncGenerator<Calibration> {
  const benchmark = await openServerBenchmark({ ...SERVER, url: mock.url, maxTokens: 1 }, monitor);
  for (const concurrency of levels) {
    await mock.takeStats();
    const { report } = await runBenchmark(benchmark, { ...RUN, concurrency, maxTokens, stagger, workers }, monitor);
    if (report.interrupted) return;
    yield computeCalibration(concurrency, report, truth, (await mock.takeStats()).lateness);
  }
}
