import { expect, test } from "vitest";
import type { Step } from "../../../src/engine/executor.ts";
import { maxStepTokens } from "../../../src/engine/scheduler/capacity.ts";
import { runOverlappedStep, runStep, type StepFunction } from "../../../src/engine/worker/step-loop.ts";
import { seededRandom } from "../../../src/random.ts";
import type { CostModel } from "./simulated-executor.ts";
import { makePrompt, type SimulatedRequest, Simulation } from "./simulation.ts";

const spans = (steps: Step[]) =>
  steps.map(({ chunks }) => chunks.map(({ start, length }) => [start, length])).filter((step) => step.length > 0);

/** Round numbers in the proportions of a large model on a GPU, with a slow engine thread. */
const FAST_DEVICE: CostModel = {
  deviceMs: (chunks) => chunks.reduce((ms, { length }) => ms + 0.02 * length, 5),
  hostMs: (chunks) => 1 + 0.005 * chunks.length,
};

function runChats(loop: StepFunction, withLength: (outputTokens: number) => Partial<SimulatedRequest>, count = 600) {
  const simulation = new Simulation({ backend: "cuda", maxBatchSize: 200, blockCount: 1200 }, loop);
  simulation.executor.costs = FAST_DEVICE;
  const random = seededRandom(3);
  const length = (mean: number) => Math.ceil(-mean * Math.log(1 - random()));
  for (let index = 0; index < count; index++) {
    simulation.add({ prompt: makePrompt(index, length(60)), ...withLength(length(40)) });
  }
  const steps = spans(simulation.drain());
  const { busyMs, elapsedMs } = simulation.executor;
  return { steps, busyShare: busyMs / elapsedMs, tokenIds: simulation.requests.map(({ tokenIds }) => tokenIds) };
}

test("with known lengths it runs exactly the steps of the plain loop", () => {
  const [plain, overlapped] = [runStep, runOverlappedStep].map((loop) =>
    runChats(loop, (maxTokens) => ({ maxTokens })),
  );
  expect(overlapped.steps).toEqual(plain.steps);
  expect(overlapped.tokenIds).toEqual(plain.tokenIds);
});

test("grammars do not turn the overlap off", () => {
  const [plain, overlapped] = [runStep, runOverlappedStep].map((loop) =>
    runChats(loop, (completeAt) => ({ completeAt }), 100),
  );
  expect(overlapped.tokenIds).toEqual(plain.tokenIds);
  expect(plain.busyShare).toBeLessThan(0.9);
  expect(overlapped.busyShare).toBeGreaterThan(0.98);
});

test("with unknown lengths it gives the same tokens, and keeps busy a device that the plain loop leaves idle", () => {
  const [plain, overlapped] = [runStep, runOverlappedStep].map((loop) => runChats(loop, (stopsAt) => ({ stopsAt })));
  expect(overlapped.tokenIds).toEqual(plain.tokenIds);
  expect(plain.busyShare).toBeLessThan(0.9);
  expect(overlapped.busyShare).toBeGreaterThan(0.98);
});

test("a token computed after a stop is dropped, and its step is still collected", () => {
  const simulation = new Simulation({}, runOverlappedStep);
  const request = simulation.add({ prompt: makePrompt(0, 10), stopsAt: 3 });
  while (!request.outcome) simulation.step();
  expect(simulation.scheduler.stats()).toMatchObject({ steps: 4, heldBlocks: 0 });
  expect(simulation.scheduler.drained).toBe(false);
  simulation.drain();
  expect([request.tokenIds.length, simulation.scheduler.stats().outputTokens]).toEqual([3, 3]);
});

test("a block enters the prefix cache once its last token is known, and under that token", () => {
  const simulation = new Simulation({}, runOverlappedStep);
  const prompt = makePrompt(0, 15);
  const first = simulation.add({ prompt, maxTokens: 2 });
  simulation.drain();
  const [placeholder, real] = [0, first.tokenIds[0]].map((token) =>
    simulation.add({ prompt: [...prompt, token, 7], maxTokens: 1 }),
  );
  simulation.drain();
  expect([placeholder.cachedTokens, real.cachedTokens]).toEqual([0, 16]);
});

test.each([
  { numTokensPerIter: 64 },
  { numTokensPerIter: 64, maxPrefillIters: 1 },
  { backend: "cuda" as const, maxBatchSize: 64 },
])("the largest step comes within a token of maxStepTokens under %o", (config) => {
  const simulation = new Simulation({ sessionLen: 500, blockCount: 4096, ...config }, runOverlappedStep);
  for (const [stream, length] of [63, ...Array(20).fill(499)].entries()) {
    simulation.add({ prompt: makePrompt(stream, length), maxTokens: 1 });
  }
  const sizes = spans(simulation.drain()).map((step) => step.reduce((sum, [, length]) => sum + length, 0));
  expect(maxStepTokens(simulation.config) - Math.max(...sizes)).toBeOneOf([0, 1]);
});
