import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { ProgressDisplay, withProgress } from "../../src/cli/progress-display.ts";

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

test("a wait that has no measure shows no count, and a short one gets no line", () => {
  vi.useFakeTimers();
  const write = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  const display = new ProgressDisplay();
  for (const [label, ms] of Object.entries({ Starting: 4000, Checking: 7000 })) {
    const done = display.begin(label);
    vi.advanceTimersByTime(ms);
    done();
  }
  expect(write.mock.calls.map(([line]) => line)).toEqual(["Checking: waiting, 5 s\n", "Checking: done, 7 s\n"]);
});

/** Makes stderr an 80-column terminal, and gives what has been written to it since the last call. */
function fakeTerminal(): () => string {
  vi.useFakeTimers();
  vi.stubEnv("TERM", "xterm");
  const { isTTY, columns } = process.stderr;
  Object.assign(process.stderr, { isTTY: true, columns: 80 });
  onTestFinished(() => {
    Object.assign(process.stderr, { isTTY, columns });
    vi.unstubAllEnvs();
  });
  const write = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  return () =>
    write.mock.calls
      .splice(0)
      .map(([text]) => text)
      .join("");
}

const LONG_TASK = { label: "A long label ".repeat(5), done: 13, total: 100, unit: "steps", finished: false } as const;

test("on a terminal, a long label is cut and its metrics are not", () => {
  const written = fakeTerminal();
  const display = new ProgressDisplay();
  display.update(LONG_TASK);
  vi.advanceTimersByTime(1000);
  display.close();
  expect(written()).toContain(`${LONG_TASK.label.slice(0, 48)}… [==----------] 13 of 100, 1 s`);
});

test("an exit in the middle of a task erases its bar", async () => {
  const written = fakeTerminal();
  const earlier = process.listeners("exit");
  await withProgress(async (display) => {
    display.update(LONG_TASK);
    vi.advanceTimersByTime(1000);
    written();
    for (const listener of process.listeners("exit")) if (!earlier.includes(listener)) listener(130);
    expect(written()).toContain("\x1b[0J");
  });
});
