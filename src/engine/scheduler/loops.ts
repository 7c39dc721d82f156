import type { Executor } from "../executor.ts";
import type { Scheduler } from "./scheduler.ts";

/** One turn of a loop, which repeats until the scheduler is drained. */
export type Turn = (scheduler: Scheduler, executor: Executor) => void;

function submitNext(scheduler: Scheduler, executor: Executor): boolean {
  const step = scheduler.schedule();
  if (step) executor.submit(step);
  return step !== undefined;
}

function collectOldest(scheduler: Scheduler, executor: Executor): void {
  scheduler.postprocess(executor.collect());
}

export const plainTurn: Turn = (scheduler, executor) => {
  submitNext(scheduler, executor);
  collectOldest(scheduler, executor);
};

/** Waits for a step only once the next is queued behind it, so the device never waits for this thread. */
export const overlappedTurn: Turn = (scheduler, executor) => {
  const submitted = submitNext(scheduler, executor);
  if (!submitted || scheduler.stepsInFlight === 2) collectOldest(scheduler, executor);
};
