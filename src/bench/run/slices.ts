// `compare --max-time`. Each side makes one run, in short slices that alternate with the other side's. Noise that lasts
// longer than a pair of slices then slows both alike.
import { EventEmitter, once } from "node:events";
import { InputError } from "../../errors.ts";
import { uniformAt } from "../../random.ts";
import type { CompareOptions } from "../compare/metrics.ts";
import { pairsAtNextLook } from "../compare/sequential.ts";
import { isDecided, type SlicePair } from "../compare/slices.ts";
import type { Slicing } from "../compare/types.ts";
import type { Slice } from "../load/driver.ts";
import { type RequestRecord, type RunIdentity, shiftRecord } from "../record.ts";
import { buildReport, type Report } from "../report/report.ts";
import type { RunResult } from "../saved/run-result.ts";
import { counted } from "../words.ts";
import type { Monitor } from "./monitor.ts";
import type { RunOptions } from "./options.ts";
import { type Benchmark, type RunListener, runBenchmark } from "./run.ts";

/** Without `-n`, a slice has as many requests for each client as fit in this time, and at least one. */
const SLICE_MS = 250;
/** Pairs that start in this time warm both sides up. They are in the records, but are not judged. */
const WARM_UP_MS = 1000;
/** A run is not given up for its error rate on fewer requests than this, unless no failure is allowed. */
const LEAST_FOR_ERROR_RATE = 100;

/** A run's timeline takes megabytes. Collecting one for each slice would disturb the slices that follow. */
const TIMELINE_BINS = 128;

/** A server's gauges were also sampled while it stood idle, so only its counters are kept. */
const NO_GAUGES = {
  waiting: null,
  running: null,
  cacheUse: null,
  series: { atMs: [], waiting: [], running: [], cacheUse: [] },
};

/** One side's run. Its clock stands still between its slices, so its rates and its records have no gaps. */
export class SlicedRun {
  readonly #events = new EventEmitter();
  readonly #result: Promise<RunResult>;
  readonly #maxErrorRate: number;
  /** Those of the slice in progress. They are counted and saved after it, when nothing is being timed. */
  #records: RequestRecord[] = [];
  #onRecord!: (record: RequestRecord) => void;
  #identity: RunIdentity | undefined;
  #clockMs = 0;
  readonly #requests = { ended: 0, failed: 0 };
  /** Settles when the target is set up and waits for its first slice. */
  readonly ready: Promise<unknown>;
  concurrency = 0;

  constructor(benchmark: Benchmark, options: RunOptions, maxTimeS: number, monitor: Monitor, listener: RunListener) {
    const send: Benchmark["send"] = async (run, begin) => {
      if (run.plan.pattern.kind !== "concurrency")
        throw new InputError("--max-time can't cut a trace's schedule into slices. Use --runs in its place.");
      this.concurrency = run.plan.concurrency;
      const result = await benchmark.send(run, (target) => {
        const loadNote = `${target.loadNote ?? ""}, in slices`;
        const hooks = begin({ ...target, loadNote, settings: { ...target.settings, sliced: true } });
        this.#onRecord = hooks.onRecord;
        return { ...hooks, onRecord: (record) => this.#records.push(record), slices: this.#slices() };
      });
      const { serverMetrics } = result.conditions;
      return {
        ...result,
        conditions: { ...result.conditions, serverMetrics: serverMetrics && { ...serverMetrics, ...NO_GAUGES } },
      };
    };
    // The comparison has one progress line, in place of each run's.
    const quiet: Monitor = {
      ...monitor,
      onProgress: (status) => status.label !== "Requests" && monitor.onProgress(status),
    };
    this.#maxErrorRate = options.maxErrorRate;
    const unbounded = { ...options, numPrompts: undefined, duration: maxTimeS };
    this.#result = runBenchmark({ ...benchmark, send }, unbounded, quiet, listener);
    this.ready = this.#untilIdle();
  }

  /** The run is sure to be invalid. */
  get hasFailed(): boolean {
    const { failed, ended } = this.#requests;
    return failed > this.#maxErrorRate * Math.max(ended, LEAST_FOR_ERROR_RATE);
  }

  async send(slice: Slice): Promise<Report> {
    this.#records = [];
    const idle = this.#untilIdle();
    this.#events.emit("next", slice);
    await idle;
    const records = this.#records;
    const report = buildReport(records, { maxErrorRate: this.#maxErrorRate }, TIMELINE_BINS);
    const startMs = records.reduce((first, { dueMs }) => Math.min(first, dueMs), Number.POSITIVE_INFINITY);
    for (const record of records) {
      this.#identity ??= record.run;
      this.#onRecord(shiftRecord(record, this.#identity, this.#clockMs - startMs));
    }
    this.#clockMs += 1000 * report.durationS;
    this.#requests.failed += report.requests.failed;
    this.#requests.ended += report.requests.failed + report.requests.completed;
    return report;
  }

  /** It rejects if no slice was sent. */
  finish(): Promise<RunResult> {
    this.#events.emit("next", undefined);
    return this.#result;
  }

  #untilIdle(): Promise<unknown> {
    return Promise.race([once(this.#events, "idle"), this.#result]);
  }

  async *#slices(): AsyncGenerator<Slice> {
    for (;;) {
      const next = once(this.#events, "next");
      this.#events.emit("idle");
      const [slice] = await next;
      if (!slice) return;
      yield slice;
    }
  }
}

interface SliceOptions {
  run: RunOptions;
  maxTimeS: number;
  gate: CompareOptions;
}

/** Sends pairs of slices until the gate is sure, time is up, a side has failed, or Ctrl-C. */
export async function alternateSlices(
  sides: [baseline: SlicedRun, candidate: SlicedRun],
  { run: { numPrompts, seed }, maxTimeS, gate }: SliceOptions,
  monitor: Monitor,
): Promise<{ pairs: SlicePair[]; slicing: Slicing }> {
  const startedMs = performance.now();
  const elapsedMs = () => performance.now() - startedMs;
  let pairs: SlicePair[] = [];
  let sent = 0;
  let lastPairMs = 0;

  function showProgress(finished: boolean): void {
    const done = Math.min(1, elapsedMs() / 1000 / maxTimeS);
    const detail = `${counted(pairs.length, "pair")} of slices`;
    monitor.onProgress({ label: "Comparing", done, total: 1, unit: "steps", finished, detail });
  }

  /** Gives whether another pair can follow. */
  async function sendPair(size: number): Promise<boolean> {
    const slice = { from: sent, to: sent + size };
    const beganMs = elapsedMs();
    const reports: Report[] = [];
    // A fixed order could keep step with a periodic disturbance, which would then always hit the same side.
    for (const side of uniformAt(seed, sent) < 0.5 ? ([0, 1] as const) : ([1, 0] as const))
      reports[side] = await sides[side].send(slice);
    sent += size;
    if (monitor.wasInterrupted()) return false;
    if (reports.every(({ requests }) => requests.completed > 0)) pairs.push(reports as [Report, Report]);
    lastPairMs = elapsedMs() - beganMs;
    showProgress(false);
    return !sides.some(({ hasFailed }) => hasFailed) && elapsedMs() + lastPairMs <= 1000 * maxTimeS;
  }

  let size = numPrompts ?? sides[0].concurrency;
  let goesOn = await sendPair(size);
  while (goesOn && elapsedMs() < WARM_UP_MS) goesOn = await sendPair(size);
  // If the warm-up took all the time, its pairs are all that there is to show.
  if (goesOn) {
    const quickestMs = Math.min(...pairs.map((pair) => 1000 * Math.max(...pair.map(({ durationS }) => durationS))));
    if (numPrompts === undefined) size *= Math.max(1, Math.floor(SLICE_MS / quickestMs));
    pairs = [];
  }
  for (let nextLook = pairsAtNextLook(0); goesOn; ) {
    goesOn = await sendPair(size);
    if (pairs.length < nextLook) continue;
    nextLook = pairsAtNextLook(pairs.length);
    goesOn &&= !isDecided(pairs, gate);
  }
  showProgress(true);
  const sliceS = pairs.flat().reduce((sum, { durationS }) => sum + durationS, 0) / (2 * pairs.length);
  return { pairs, slicing: { pairs: pairs.length, requests: size, sliceS, elapsedS: elapsedMs() / 1000, maxTimeS } };
}
