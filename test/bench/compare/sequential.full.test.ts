import { expect, test } from "vitest";
import { SLICE_SCENARIOS, simulateSlicedGate } from "../../../benchmarks/gate-simulation.ts";

test.each(Object.entries(SLICE_SCENARIOS))("false alarms stay under 1 in 100, with %s", (_, scenario) => {
  expect(simulateSlicedGate({ ...scenario, regression: 0.05 }, 1000).regression).toBeLessThan(0.01);
  const same = simulateSlicedGate(scenario, 300);
  expect(same.regression).toBe(0);
  expect(same.faster).toBeLessThanOrEqual(0.01);
  expect(simulateSlicedGate({ ...scenario, regression: 0.1 }, 300).pass).toBe(0);
});
