import { createRequire } from "node:module";
import type * as CliProgress from "cli-progress";
import type { Status } from "../bench/run/monitor.ts";
import { grouped, megabytes } from "../bench/words.ts";
import { divertLog, log, logs } from "./log.ts";

interface Task {
  status: Status;
  startedMs: number;
  /** When the task last printed a plain line. */
  shownMs?: number;
  bar?: CliProgress.SingleBar;
}

/** Tasks that end sooner than this are not worth a line. */
const QUIET_MS = 500;
const TICK_MS = 200;
const PLAIN_INTERVAL_MS = 5000;
const BAR_WIDTH = 12;
const MIN_LABEL_WIDTH = 8;

/** One step is a wait that has no measure. */
function isWait({ unit, total, detail }: Status): boolean {
  return unit === "steps" && total === 1 && detail === undefined;
}

/** A wait has no progress to show, so it gets a permanent line only once it might be taken for a hang. */
function isWorthALine({ status, startedMs }: Task): boolean {
  return performance.now() - startedMs >= (isWait(status) ? PLAIN_INTERVAL_MS : QUIET_MS);
}

function countOf(status: Status): string {
  const { done, total, unit, finished } = status;
  if (isWait(status)) return finished ? "done" : "waiting";
  const amount = unit === "bytes" ? megabytes : grouped;
  return total > 0 ? `${amount(done)} of ${amount(total)}` : amount(done);
}

function describe({ status, startedMs }: Task): string {
  return `${status.detail ?? countOf(status)}, ${grouped((performance.now() - startedMs) / 1000)} s`;
}

/** A line that wrapped could not be redrawn. The label gives way first, since a metric cut short reads as another. */
function fitLine(label: string, metrics: string): string {
  const width = (process.stderr.columns || 80) - 1;
  const room = Math.max(MIN_LABEL_WIDTH, width - metrics.length);
  return `${label.length > room ? `${label.slice(0, room - 1)}…` : label}${metrics}`.slice(0, width);
}

/** Shows any number of tasks on stderr: as bars on a terminal, and as a line every few seconds elsewhere. */
export class ProgressDisplay {
  readonly #tasks = new Map<string, Task>();
  readonly #drawsBars = process.stderr.isTTY && process.env.TERM !== "dumb";
  #bars: CliProgress.MultiBar | undefined;
  #timer: NodeJS.Timeout | undefined;

  /** Cheap to call often: drawing follows a timer. */
  readonly update = (status: Status): void => {
    if (!logs("info")) return;
    const task = this.#tasks.get(status.label) ?? { status, startedMs: performance.now() };
    task.status = status;
    this.#tasks.set(status.label, task);
    this.#timer ??= setInterval(() => this.#draw(), TICK_MS).unref();
    if (status.finished) this.#finish(task);
  };

  /** Shows a wait that has no measure, until the function that it gives is first called. */
  begin(label: string): () => void {
    const status = { label, done: 0, total: 1, unit: "steps", finished: false } as const;
    this.update(status);
    // A later wait may have the same label, and a second call must not end that one.
    return () => this.#tasks.get(label)?.status === status && this.update({ ...status, done: 1, finished: true });
  }

  /** Drops the tasks that never finished. */
  close(): void {
    this.#tasks.clear();
    this.#stop();
  }

  #draw(): void {
    const now = performance.now();
    for (const task of this.#tasks.values()) {
      if (now - task.startedMs < QUIET_MS) continue;
      if (this.#drawsBars) this.#drawBar(task);
      else if (isWorthALine(task) && now - (task.shownMs ?? -Infinity) >= PLAIN_INTERVAL_MS) {
        task.shownMs = now;
        log.info(`${task.status.label}: ${describe(task)}`);
      }
    }
  }

  #drawBar(task: Task): void {
    this.#bars ??= this.#startBars();
    const { label, done, total } = task.status;
    const payload = { label, text: describe(task) };
    task.bar ??= this.#bars.create(1, 0, payload);
    task.bar.update(total > 0 ? done / total : 0, payload);
  }

  #startBars(): CliProgress.MultiBar {
    // Most commands draw no bar, so they need not load this.
    const cliProgress: typeof CliProgress = createRequire(import.meta.url)("cli-progress");
    const bars = new cliProgress.MultiBar({
      format: (options, { progress }, { label, text }) =>
        fitLine(label, ` [${cliProgress.Format.BarFormat(progress, options)}] ${text}`),
      barsize: BAR_WIDTH,
      clearOnComplete: true,
      forceRedraw: true,
      // Leaves the terminal's wrapping alone, so that a sudden exit has nothing to restore.
      linewrap: true,
    });
    divertLog((line) => {
      bars.log(line);
      bars.update();
    });
    return bars;
  }

  #finish(task: Task): void {
    this.#tasks.delete(task.status.label);
    if (task.bar) this.#bars?.remove(task.bar);
    if (this.#tasks.size === 0) this.#stop();
    if (isWorthALine(task)) log.info(`${task.status.label}: ${describe(task)}`);
  }

  #stop(): void {
    clearInterval(this.#timer);
    this.#timer = undefined;
    this.#bars?.stop();
    this.#bars = undefined;
    divertLog(undefined);
  }
}

/** Gives `work` a display, and clears it away before an error is printed or Ctrl-C exits. */
export async function withProgress<T>(work: (display: ProgressDisplay) => Promise<T>): Promise<T> {
  const display = new ProgressDisplay();
  const close = () => display.close();
  process.once("exit", close);
  try {
    return await work(display);
  } finally {
    process.off("exit", close);
    close();
  }
}
