import { afterEach, expect, test, vi } from "vitest";
import { parseIdleTime, watchMachine } from "../../src/bench/machine-use.ts";

afterEach(() => void vi.restoreAllMocks());

/** The use over two seconds, on a machine whose cores 0, 2 and 33 are online. Only core 0 is idle. */
function measure(mask: string, clientMs: number) {
  const readAt = (ticks: number) =>
    parseIdleTime(
      `cpu  9 0 9 ${ticks + 14} 0\ncpu0 3 0 3 ${ticks} 0\ncpu2 3 0 3 7 0\ncpu33 3 0 3 7 0\nintr 5\n`,
      `Name:\tnode\nCpus_allowed:\t${mask}\n`,
    );
  const read = vi.fn().mockReturnValueOnce(readAt(50)).mockReturnValueOnce(readAt(250));
  const now = vi.spyOn(performance, "now").mockReturnValue(0);
  vi.spyOn(process, "cpuUsage").mockReturnValue({ user: 1000 * clientMs, system: 0 });
  const readUse = watchMachine(read);
  now.mockReturnValue(2000);
  return readUse();
}

test("only the cores in the affinity mask count toward a busy machine", () => {
  expect(measure("ff,ffffffff", 3000)).toEqual({ clientShare: 0.5, busyShare: expect.closeTo(2 / 3) });
  expect(measure("02,00000004", 2000)).toEqual({ clientShare: 0.5, busyShare: 1 });
});

test("a client that is pinned to cores of its own shares none", () => {
  expect(measure("02,00000004", 3800)).toBeUndefined();
});
