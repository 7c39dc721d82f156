import { median } from "simple-statistics";
import { grouped, megabytes } from "../../src/bench/words.ts";
import { forkMock } from "../../src/mock/process.ts";
import type { MockSettings } from "../../src/mock/settings.ts";
import { run } from "../run.ts";
import type { Outcome } from "./outcome.ts";
import { BIN, type StressResult, stress } from "./tools.ts";

async function against(settings: Partial<MockSettings>, ...args: (string | number)[]): Promise<StressResult> {
  const mock = await forkMock(settings);
  return stress(["--url", mock.url, ...args]).finally(mock.close);
}

/** This load asks for a million chunks a second. */
export async function overload(): Promise<Outcome> {
  const { verdict, findings } = await against({ gapMs: 1 }, "-c", 1000, "--max-tokens", 100, "--workers", 1);
  const lag = findings.find(({ code }) => code === "client-lag");
  return { checks: [{ target: `The run is not called valid: ${verdict}. ${lag?.message}`, met: lag !== undefined }] };
}

export async function slowStreams(): Promise<Outcome> {
  const streams = 10_000;
  const result = await against({ gapMs: 1000 }, "-c", streams, "-n", streams, "--max-tokens", 12, "--stagger", 10);
  const { requests, inFlight, ttftMs, peakMemoryBytes, findings } = result;
  const verdict = [result.verdict, ...findings.map(({ message }) => message)].join(". ");
  const seen = `${grouped(inFlight?.peak ?? 0)} at once, ${requests.failed} failed, ${megabytes(peakMemoryBytes)}`;
  const target = `10,000 streams hold: ${seen}, median TTFT ${grouped(ttftMs?.p50 ?? 0, 1)} ms for a true 50, ${verdict}`;
  return { checks: [{ target, met: inFlight?.peak === streams && requests.completed === streams }] };
}

export async function million(): Promise<Outcome> {
  const parseRun = (count: number) =>
    against({ ttftMs: 0, gapMs: 0 }, "-c", 64, "-n", count, "--dataset", "random:in=8,out=2");
  const [short, long] = [await parseRun(100_000), await parseRun(1_000_000)];
  const target =
    `A million requests take at most 1.5 times the memory of 100,000: ${megabytes(long.peakMemoryBytes)} against ` +
    `${megabytes(short.peakMemoryBytes)}, at ${grouped(long.rps ?? 0)} requests/s`;
  const met = long.requests.completed === 1_000_000 && long.peakMemoryBytes <= 1.5 * short.peakMemoryBytes;
  return { checks: [{ target, met }] };
}

export async function help(): Promise<Outcome> {
  const times = Array.from({ length: 11 }, () => {
    const beganMs = performance.now();
    run(process.execPath, [BIN, "stress", "--help"]);
    return performance.now() - beganMs;
  });
  return {
    checks: [{ target: `stress --help answers in 150 ms: ${grouped(median(times))}`, met: median(times) <= 150 }],
  };
}
