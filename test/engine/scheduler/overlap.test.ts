import { expect, test } from "vitest";
import type { Step } from "../../../src/engine/executor.ts";
import { overlappedTurn, plainTurn, type Turn } from "../../../src/engine/scheduler/loops.ts";
import { maxStepTokens } from "../../../src/engine/scheduler/step-budget.ts";
import { seededRandom } from "../../../src/random.ts";
import type { CostModel } from "./simulated-executor.ts";
import { promptOf, type SimulatedRequest, Simulation } from "./simulation.ts";

const spans = (steps: Step[]) =>
  steps.map(({ chunks }) => chunks.map(({ start, length }) => [start, length])).filter((step) => step.length > 0);

/** Round numbers in the proportions of a large model on a GPU, with a slow engine thread. */
const FAST_DEVICE: CostModel = {
  deviceMs: (chunks) => chunks.reduce((ms, { length }) => ms + 0.02 * length, 5),
  hostMs: (chunks) => 1 + 0.005 * chunks.length,
};

function runChats(turn: Turn, withLength: (outputTokens: number) => Partial<SimulatedRequest>) {
  const simulation = new Simulation({ backend: "cuda", maxBatchSize: 200, blockCount: 1200 }, turn);
  simulation.executor.costs = FAST_DEVICE;
  const random = seededRandom(3);
  const length = (mean: number) => Math.ceil(-mean * Math.log(1 - random()));
  for (let index = 0; index < 600; index++) {
    simulation.add({ prompt: promptOf(index, length(60)), ...withLength(length(40)) });
  }
  const steps = spans(simulation.drain());
  const { busyMs, elapsedMs } = simulation.executor;
  return { steps, busyShare: busyMs / elapsedMs, tokenIds: simulation.requests.map(({ tokenIds }) => tokenIds) };
}

test("with known lengths it runs the very steps of the plain loop, and none more", () => {
  const [plain, overlapped] = [plainTurn, overlappedTurn].map((turn) => runChats(turn, (maxTokens) => ({ maxTokens })));
  expect(overlapped.steps).toEqual(plain.steps);
  expect(overlapped.tokenIds).toEqual(plain.tokenIds);
});

test("with unknown lengths it gives the same tokens, and keeps busy a device that the plain loop leaves idle", () => {
  const [plain, overlapped] = [plainTurn, overlappedTurn].map((turn) => runChats(turn, (stopsAt) => ({ stopsAt })));
  expect(overlapped.tokenIds).toEqual(plain.tokenIds);
  expect(plain.busyShare).toBeLessThan(0.9);
  expect(overlapped.busyShare).toBeGreaterThan(0.98);
});

test("a token computed after a stop is dropped, and its step is still collected", () => {
  const simulation = new Simulation({}, overlappedTurn);
  const request = simulation.add({ prompt: promptOf(0, 10), stopsAt: 3 });
  while (!request.outcome) simulation.step();
  expect(simulation.scheduler.stats()).toMatchObject({ steps: 4, heldBlocks: 0 });
  expect(simulation.scheduler.drained).toBe(false);
  simulation.drain();
  expect([request.tokenIds.length, simulation.scheduler.stats().outputTokens]).toEqual([3, 3]);
});

test("a block is offered for prefix hits once its last token is known, and under that token", () => {
  const simulation = new Simulation({}, overlappedTurn);
  const prompt = promptOf(0, 15);
  const first = simulation.add({ prompt, maxTokens: 2 });
  simulation.drain();
  const [standIn, real] = [0, first.tokenIds[0]].map((token) =>
    simulation.add({ prompt: [...prompt, token, 7], maxTokens: 1 }),
  );
  simulation.drain();
  expect([standIn.cachedTokens, real.cachedTokens]).toEqual([0, 16]);
});

test.each([
  { numTokensPerIter: 64 },
  { numTokensPerIter: 64, maxPrefillIters: 1 },
  { backend: "cuda" as const, maxBatchSize: 64 },
])("the largest step comes within a token of maxStepTokens under %o", (config) => {
  const simulation = new Simulation({ sessionLen: 500, blockCount: 4096, ...config }, overlappedTurn);
  for (const [stream, length] of [63, ...Array(20).fill(499)].entries()) {
    simulation.add({ prompt: promptOf(stream, length), maxTokens: 1 });
  }
  const sizes = spans(simulation.drain()).map((step) => step.reduce((sum, [, length]) => sum + length, 0));
  expect(maxStepTokens(simulation.config) - Math.max(...sizes)).toBeOneOf([0, 1]);
});
