import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { Watchdog } from "../../src/engine/watchdog.ts";
import { createHeartbeat, PULSE, STEP_TOKENS } from "../../src/engine/worker/messages.ts";

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

function watch(stepTokens: number, tickMs = 1000) {
  const heartbeat = createHeartbeat();
  heartbeat[STEP_TOKENS] = stepTokens;
  const onStall = vi.fn();
  const watchdog = new Watchdog(heartbeat, tickMs, onStall);
  watchdog.setWatching(true);
  return { heartbeat, onStall, watchdog };
}

test.each([
  [256, 60, /no layer of a 256-token step finished in 60 s/],
  [4096, 240, /4096-token step finished in 240 s/],
  [0, 60, /neither started a step nor answered in 60 s/],
])("silence with %i tokens in the executor is reported once, after %i s", (tokens, seconds, message) => {
  const { onStall } = watch(tokens);
  vi.advanceTimersByTime(1000 * seconds - 1);
  expect(onStall).not.toHaveBeenCalled();
  vi.advanceTimersByTime(1e6);
  expect(onStall.mock.calls).toEqual([[expect.stringMatching(message)]]);
});

test("neither a slow step whose layers finish nor an idle engine is a stall", () => {
  const { heartbeat, onStall, watchdog } = watch(256);
  for (let layer = 0; layer < 80; layer++) {
    vi.advanceTimersByTime(50_000);
    Atomics.add(heartbeat, PULSE, 1);
  }
  watchdog.setWatching(false);
  vi.advanceTimersByTime(1e6);
  expect(onStall).not.toHaveBeenCalled();
});

test("time in which the caller's own loop could not run does not count", async () => {
  vi.useRealTimers();
  const { onStall, watchdog } = watch(256, 1);
  Atomics.wait(createHeartbeat(), 0, 0, 200);
  await new Promise((resolve) => setTimeout(resolve, 2));
  watchdog.setWatching(false);
  expect(onStall).not.toHaveBeenCalled();
});

test.each([
  [0, 0],
  [256, 1],
])("while images are being decoded, silence with %i tokens in the executor is reported %i times", (tokens, times) => {
  const { onStall, watchdog } = watch(tokens);
  watchdog.isDecoding = true;
  vi.advanceTimersByTime(1e6);
  expect(onStall).toHaveBeenCalledTimes(times);
});
