import { expect, test } from "vitest";
import { surveyServers } from "./simulated-servers.ts";

// The estimates were tuned on these seeds. docs/benchmarks.md has the result on others.
test("of 2,000 seeded servers, no valid run is over 5% wrong where a client could tell, and under 1% of the honest ones are doubted", async () => {
  const { wrong, doubted, ...counts } = await surveyServers(0, 2000);
  console.log({ ...counts, doubted: doubted.length });
  expect(wrong).toEqual([]);
  expect(counts.excused).toBeLessThan(100);
  expect(counts.honest).toBeGreaterThan(800);
  expect(doubted.length / counts.honest).toBeLessThan(0.01);
});
