import { describe, expect, test } from "vitest";
import { LOOPS, makePrompt, Simulation } from "./simulation.ts";

const beams = (width: number) => ({ beams: { width, lengthPenalty: 1 }, choices: width });
const outputLengths = ({ requests }: Simulation, last: number) =>
  requests.slice(-last).map(({ tokenIds }) => tokenIds.length);

describe.each(LOOPS)("%s", (_, loop) => {
  test("beams compute their prompt once, and copy only the block in which they diverge", () => {
    const simulation = new Simulation({}, loop);
    simulation.add({ prompt: makePrompt(0, 100), maxTokens: 2, ...beams(4) });
    const steps = simulation.drain().filter(({ chunks }) => chunks.length > 0);
    expect(steps.map(({ chunks }) => chunks.map(({ length }) => length))).toEqual([[100], [1, 1, 1, 1]]);
    expect(steps[1].blockCopies).toHaveLength(3);
    expect(simulation.scheduler.stats().peakHeldBlocks).toBe(6 + 4);
  });

  test("on a small cache beams are cut to what it holds if they never share again, or refused", () => {
    const simulation = new Simulation({ blockCount: 10 }, loop);
    simulation.add({ prompt: makePrompt(0, 40), ...beams(4) });
    simulation.drain();
    expect(outputLengths(simulation, 4)).toEqual([25, 25, 25, 25]);
    expect(simulation.add({ prompt: makePrompt(0, 40), ...beams(9) }).outcome).toEqual({
      reason: "error",
      error: expect.stringMatching(/does not fit/),
    });
  });

  test("a beam search is preempted whole, and its beams share blocks again when they are recomputed", () => {
    const simulation = new Simulation({ blockCount: 24, prefixCacheTokens: 0 }, loop);
    for (let index = 0; index < 64; index++) simulation.add({ prompt: [index], stopsAt: 1 });
    simulation.drain();
    simulation.add({ prompt: makePrompt(1, 140), stopsAt: 100 });
    simulation.add({ prompt: makePrompt(2, 100), stopsAt: 1000, maxTokens: 60, ...beams(4) });
    simulation.drain();
    const { preemptions, recomputedTokens } = simulation.scheduler.stats();
    expect(outputLengths(simulation, 4)).toEqual([60, 60, 60, 60]);
    expect(preemptions).toBe(1);
    expect(recomputedTokens).toBeGreaterThan(100);
    expect(recomputedTokens).toBeLessThan(250);
  });

  test("parallel samples share their prompt with the prefix cache off", () => {
    const simulation = new Simulation({ prefixCacheTokens: 0 }, loop);
    simulation.add({ prompt: makePrompt(0, 1000), maxTokens: 8, choices: 6 });
    simulation.drain();
    expect(simulation.computedTokens).toBe(992 + 6 * (8 + 7));
    expect(simulation.scheduler.stats().peakHeldBlocks).toBe(62 + 6);
  });

  test("parallel samples take turns on a cache that holds one, and none is cut short", () => {
    const simulation = new Simulation({ blockCount: 8, maxBatchSize: 2 }, loop);
    simulation.add({ prompt: makePrompt(0, 40), maxTokens: 80, choices: 5 });
    simulation.drain();
    expect(outputLengths(simulation, 5)).toEqual([80, 80, 80, 80, 80]);
  });
});
