import type { Progress } from "../../progress.ts";
import type { RequestRecord } from "../record.ts";
import { grouped } from "../words.ts";

/** `detail` is shown in place of the plain count. */
export type Status = Progress & { detail?: string };

/** How a run talks to its user. The harness itself prints nothing and handles no signal. */
export interface Monitor {
  debug(message: string): void;
  info(message: string): void;
  warn(message: string): void;
  /** For a warning that each of several runs would repeat. */
  warnOnce(message: string): void;
  onProgress(status: Status): void;
  /** Shows a wait of unknown length, until the returned function is first called. */
  beginWait(label: string): () => void;
  /** Ctrl-C exits at once until this is first called. After that it aborts the signal, so that results can be saved. */
  catchInterrupt(): AbortSignal;
  wasInterrupted(): boolean;
}

/** Says what the target is doing, `seconds` into the run. */
export type DescribeActivity = (seconds: number) => Promise<string>;

const POLL_MS = 500;

interface Extent {
  /** Infinity where only time ends the run. */
  requests: number;
  durationMs?: number | undefined;
}

/** A run's progress line. It includes the target's activity, so that it moves before any request has ended. */
export class LiveMetrics {
  readonly #monitor: Monitor;
  readonly #extent: Extent;
  readonly #timer: NodeJS.Timeout;
  readonly #startedMs = performance.now();
  #ended = 0;
  #failed = 0;
  #ttft = { sumMs: 0, count: 0 };
  #activity = "";
  #finished = false;

  constructor(monitor: Monitor, extent: Extent, describeActivity: DescribeActivity) {
    this.#monitor = monitor;
    this.#extent = extent;
    this.#timer = setInterval(async () => {
      // If the target has died, its failed requests say why.
      this.#activity = await describeActivity((performance.now() - this.#startedMs) / 1000).catch(() => "");
      if (!this.#finished) this.#show();
    }, POLL_MS);
    this.#show();
  }

  add({ outcome, dueMs, chunksMs: [firstMs] }: RequestRecord): void {
    if (outcome !== "interrupted") this.#ended++;
    if (outcome === "failed") this.#failed++;
    if (outcome !== "completed" || firstMs === undefined) return;
    this.#ttft.sumMs += firstMs - dueMs;
    this.#ttft.count++;
  }

  finish(): void {
    clearInterval(this.#timer);
    this.#activity = "";
    this.#finished = true;
    this.#show();
  }

  #show(): void {
    const { requests, durationMs = Number.POSITIVE_INFINITY } = this.#extent;
    const { sumMs, count } = this.#ttft;
    const parts = [
      Number.isFinite(requests) ? `${grouped(this.#ended)} of ${grouped(requests)}` : `${grouped(this.#ended)} ended`,
      this.#failed > 0 && `${grouped(this.#failed)} failed`,
      this.#activity,
      count > 0 && !this.#finished && `TTFT ${grouped(sumMs / count)} ms`,
    ];
    this.#monitor.onProgress({
      label: "Requests",
      done: Math.min(1, Math.max(this.#ended / requests, (performance.now() - this.#startedMs) / durationMs)),
      total: 1,
      unit: "steps",
      finished: this.#finished,
      detail: parts.filter(Boolean).join(", "),
    });
  }
}
