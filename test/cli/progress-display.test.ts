import { afterEach, expect, test, vi } from "vitest";
import { ProgressDisplay } from "../../src/cli/progress-display.ts";

afterEach(() => {
  vi.useRealTimers();
  vi.restoreAllMocks();
});

test("off a terminal, two tasks get a line every few seconds, and a quick one gets none", () => {
  vi.useFakeTimers();
  const write = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  const display = new ProgressDisplay();
  display.update({ label: "Quick", done: 1, total: 1, unit: "steps", finished: true });
  for (let tenth = 0; tenth <= 70; tenth++) {
    display.update({ label: "Download", done: tenth * 1e6, total: 70e6, unit: "bytes", finished: tenth === 70 });
    if (tenth <= 20) display.update({ label: "Build", done: tenth, total: 20, unit: "steps", finished: tenth === 20 });
    vi.advanceTimersByTime(100);
  }
  expect(write.mock.calls.map(([line]) => line)).toEqual([
    "Download: 5.0 MB of 70.0 MB, 1 s\n",
    "Build: 5 of 20, 1 s\n",
    "Build: 20 of 20, 2 s\n",
    "Download: 55.0 MB of 70.0 MB, 6 s\n",
    "Download: 70.0 MB of 70.0 MB, 7 s\n",
  ]);
});
