import type { RequestRecord } from "../../bench/record.ts";
import { grouped } from "../../bench/words.ts";
import type { ProgressDisplay } from "../progress-display.ts";

const POLL_MS = 500;

export interface Extent {
  /** Infinity where only time ends the run. */
  requests: number;
  durationMs?: number | undefined;
}

/** The live figures of a run. `activity` says what the target is doing, so they move before any request ends. */
export class LiveFigures {
  readonly #display: ProgressDisplay;
  readonly #extent: Extent;
  readonly #timer: NodeJS.Timeout;
  readonly #startedMs = performance.now();
  #ended = 0;
  #failed = 0;
  #ttft = { sumMs: 0, count: 0 };
  #activity = "";
  #finished = false;

  constructor(display: ProgressDisplay, extent: Extent, activity: (seconds: number) => Promise<string>) {
    this.#display = display;
    this.#extent = extent;
    this.#timer = setInterval(async () => {
      // If the target has died, its failed requests say why.
      this.#activity = await activity((performance.now() - this.#startedMs) / 1000).catch(() => "");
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
    this.#display.update({
      label: "Requests",
      done: Math.min(1, Math.max(this.#ended / requests, (performance.now() - this.#startedMs) / durationMs)),
      total: 1,
      unit: "steps",
      finished: this.#finished,
      detail: parts.filter(Boolean).join(", "),
    });
  }
}
