import { setTimeout as sleep } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { codesOf, FILES, listeningMock } from "./stress-support.ts";
import { Shell } from "./support.ts";

test("a client that is suspended blames itself, and times no request out", async () => {
  const mock = await listeningMock({ gapMs: 20 });
  const shell = new Shell();
  const load = "-c 4 -n 8 --max-tokens 40 --timeout 2".split(" ");
  const { child, ended } = shell.start(["stress", "--url", mock.url, ...load, ...FILES]);
  await vi.waitUntil(() => mock.asked.length >= 1 + 4, { timeout: 100_000, interval: 5 });
  await sleep(200);
  child.kill("SIGSTOP");
  await sleep(2500);
  child.kill("SIGCONT");
  await ended;
  const result = shell.json("run.json");
  expect([result.verdict, codesOf(result)]).toEqual(["suspect", ["client-lag", "few-samples"]]);
  expect(result.findings[0].message).toMatch(/It did not run for \d/);
});
