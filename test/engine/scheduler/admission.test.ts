import { expect, test } from "vitest";
import { seededRandom } from "../../../src/random.ts";
import { makePrompt, type SimulatedRequest, Simulation } from "./simulation.ts";

/** Chat-like lengths, most short and a few long, on a pool of two context lengths. */
function runChats(withLength: (outputTokens: number) => Partial<SimulatedRequest>) {
  const simulation = new Simulation({ blockSize: 32, blockCount: 256 });
  const random = seededRandom(7);
  const length = (mean: number) => Math.ceil(-mean * Math.log(1 - random()));
  for (let index = 0; index < 600; index++) {
    simulation.add({ prompt: makePrompt(index, length(100)), ...withLength(length(150)) });
  }
  const steps = simulation.drain();
  const { preemptions, recomputedTokens } = simulation.scheduler.stats();
  const whileOthersWait = steps.slice(0, steps.length / 2);
  const batch = whileOthersWait.reduce((sum, step) => sum + step.chunks.length, 0) / whileOthersWait.length;
  return { preemptions, recomputedShare: recomputedTokens / simulation.computedTokens, batch };
}

test.each([
  [9, 3],
  [8, 2],
])("the worked example in admission.ts: a pool of %i blocks starts %i of its requests", (blockCount, running) => {
  const simulation = new Simulation({ blockSize: 16, blockCount });
  const table = [
    { tokens: 40, stepsLeft: 8 },
    { tokens: 20, stepsLeft: 60 },
    { tokens: 30, stepsLeft: 24 },
  ];
  for (const [stream, { tokens, stepsLeft }] of table.entries()) {
    simulation.add({ prompt: makePrompt(stream, tokens), maxTokens: 1 + stepsLeft });
  }
  simulation.step();
  expect(simulation.scheduler.stats()).toMatchObject({ running, waiting: 3 - running });
  simulation.drain();
  expect(simulation.scheduler.stats().preemptions).toBe(0);
});

test("known lengths are never recomputed, and unknown ones rarely, at much the same concurrency", () => {
  const known = runChats((maxTokens) => ({ maxTokens }));
  const unknown = runChats((stopsAt) => ({ stopsAt }));
  expect(known.preemptions).toBe(0);
  // Reserving each request's maxTokens, the context length, would run two at a time.
  expect(unknown.batch).toBeGreaterThan(25);
  expect(unknown.batch).toBeGreaterThan(0.9 * known.batch);
  expect(unknown.recomputedShare).toBeLessThan(0.03);
});

test("outputs far longer than any before them are not preempted over and over", () => {
  const simulation = new Simulation({ blockSize: 32, blockCount: 128, sessionLen: 1024 });
  for (let index = 0; index < 64; index++) simulation.add({ prompt: [index], stopsAt: 2 });
  for (let index = 0; index < 100; index++) simulation.add({ prompt: makePrompt(index, 30), stopsAt: 900 });
  simulation.drain();
  expect(simulation.scheduler.stats().recomputedTokens / simulation.computedTokens).toBeLessThan(0.15);
});

test("long prompts on a cache that holds a few are each computed once", () => {
  const simulation = new Simulation({ blockSize: 64, blockCount: 1000, sessionLen: 20_000 });
  for (let index = 0; index < 12; index++) simulation.add({ prompt: makePrompt(index, 16_000), stopsAt: 40 });
  simulation.drain();
  expect(simulation.scheduler.stats().recomputedTokens).toBe(0);
});

test("a shared prefix is counted once, so its requests run together", () => {
  const simulation = new Simulation({ blockCount: 64 });
  for (let index = 0; index < 10; index++) {
    simulation.add({ prompt: [...makePrompt(0, 512), ...makePrompt(1 + index, 4)], maxTokens: 20 });
  }
  expect(Math.max(...simulation.drain().map((step) => step.chunks.length))).toBe(10);
});

test("short prompts do not overtake a long one that waits for blocks", () => {
  const simulation = new Simulation({ blockCount: 8 });
  simulation.add({ prompt: makePrompt(0, 40), maxTokens: 10 });
  const long = simulation.add({ prompt: makePrompt(1, 110), maxTokens: 10 });
  const short = simulation.add({ prompt: makePrompt(2, 4), maxTokens: 10 });
  while (long.tokenIds.length === 0) {
    expect(short.tokenIds).toEqual([]);
    simulation.step();
  }
});
