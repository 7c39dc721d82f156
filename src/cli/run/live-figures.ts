import type { RequestRecord } from "../../bench/record.ts";
import { grouped } from "../../bench/words.ts";
import type { ProgressDisplay } from "../progress-display.ts";

const POLL_MS = 500;

/** The live figures of a run. `activity` says what the target is doing, so they move before any request ends. */
export class LiveFigures {
  readonly #display: ProgressDisplay;
  readonly #total: number;
  readonly #timer: NodeJS.Timeout;
  #ended = 0;
  #failed = 0;
  #activity = "";
  #finished = false;

  constructor(display: ProgressDisplay, total: number, activity: () => Promise<string>) {
    this.#display = display;
    this.#total = total;
    this.#timer = setInterval(async () => {
      // If the target has died, its failed requests say why.
      this.#activity = await activity().catch(() => "");
      if (!this.#finished) this.#show();
    }, POLL_MS);
    this.#show();
  }

  add({ outcome }: RequestRecord): void {
    if (outcome !== "interrupted") this.#ended++;
    if (outcome === "failed") this.#failed++;
  }

  finish(): void {
    clearInterval(this.#timer);
    this.#activity = "";
    this.#finished = true;
    this.#show();
  }

  #show(): void {
    const parts = [
      `${grouped(this.#ended)} of ${grouped(this.#total)}`,
      this.#failed > 0 && `${grouped(this.#failed)} failed`,
      this.#activity,
    ];
    this.#display.update({
      label: "Requests",
      done: this.#ended,
      total: this.#total,
      unit: "steps",
      finished: this.#finished,
      detail: parts.filter(Boolean).join(", "),
    });
  }
}
