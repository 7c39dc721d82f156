import { describe, expect, test } from "vitest";
import { runOverlappedStep, runStep } from "../../../src/engine/worker/step-loop.ts";
import { seededRandom } from "../../../src/random.ts";
import { MODELS, runChaos } from "./chaos.ts";
import { createDraftModel, EagerPolicy, OracleProposer } from "./simulated-drafts.ts";
import type { CostModel } from "./simulated-executor.ts";
import { type DraftsFactory, LOOPS, makePrompt, Simulation } from "./simulation.ts";

const oracle =
  (chance: number, claimed = chance): DraftsFactory =>
  (simulation) => ({ maxTokens: 16, proposer: new OracleProposer(simulation, chance, claimed) });
const always =
  (drafts: DraftsFactory): DraftsFactory =>
  (simulation) => ({ ...drafts(simulation), policy: new EagerPolicy() });
const draftModel =
  (config: Parameters<typeof createDraftModel>[1]): DraftsFactory =>
  (simulation) => ({ maxTokens: 16, ...createDraftModel(simulation, config) });

test.each(MODELS)("%s: drafts change no output, and lose no block, whatever else goes on", (model) => {
  const totals = { accepted: 0, rejected: 0, preemptions: 0, prefixHitTokens: 0 };
  for (let seed = 0; seed < 6; seed++) {
    let simulation: Simulation;
    try {
      simulation = runChaos(seed, 110, LOOPS[seed % 2][1], model, true);
    } catch (cause) {
      throw new Error(`seed ${seed} failed`, { cause });
    }
    const { speculation, preemptions, prefixHitTokens } = simulation.scheduler.stats();
    totals.accepted += speculation.acceptedTokens;
    totals.rejected += speculation.draftTokens - speculation.acceptedTokens;
    totals.preemptions += preemptions;
    totals.prefixHitTokens += prefixHitTokens;
  }
  expect(Math.min(totals.accepted, totals.rejected, totals.prefixHitTokens)).toBeGreaterThan(100);
  expect(totals.preemptions).toBeGreaterThan(0);
});

describe.each(LOOPS)("%s", (_, loop) => {
  const RECURRENT = { maxBatchSize: 2, stateSlots: 40, maxSnapshots: 8 };

  test.each([
    ["a plain request", {}, {}],
    ["bad words and a minimum", {}, { badSpans: [[20, 22]], minTokens: 50, stopTokenIds: [7] }],
    ["a constraint", {}, { completeAt: 200 }],
    ["a sliding window", { cacheGroups: [{ window: 5 }] }, {}],
    ["recurrent state", RECURRENT, {}],
  ])("right drafts are all accepted, with %s", (_, config, request) => {
    const simulation = new Simulation(config, loop, always(oracle(1)));
    simulation.add({ prompt: makePrompt(1, 20), maxTokens: 104, ...request });
    simulation.drain();
    const { steps, speculation } = simulation.scheduler.stats();
    expect(steps).toBeLessThanOrEqual(8);
    expect(speculation).toMatchObject({ drafts: 6, draftTokens: 96, acceptedByPosition: Array(16).fill(6) });
  });

  test.each([
    ["full attention", {}],
    ["recurrent state", RECURRENT],
  ])("with %s, the next turn hits as much of an answer as it would without drafts", (_, config) => {
    const [plain, drafted] = [undefined, always(oracle(0.9))].map((drafts) => {
      const simulation = new Simulation(config, loop, drafts);
      const prompt = makePrompt(1, 20);
      const first = simulation.add({ prompt, maxTokens: 104 });
      simulation.drain();
      const second = simulation.add({ prompt: [...prompt, ...first.tokenIds, 1, 2], maxTokens: 1 });
      simulation.drain();
      return second.cachedTokens;
    });
    expect([plain, drafted]).toEqual([112, 112]);
  });

  test("the proposer is told the samples after the draft tokens that were rejected", () => {
    const reports: [accepted: number, samples: number][] = [];
    const simulation = new Simulation({}, loop, (simulation) => {
      const observeRejected = (_, accepted: number, samples: number[]) => reports.push([accepted, samples.length]);
      const proposer = Object.assign(new OracleProposer(simulation, 0.6), { observeRejected });
      return { maxTokens: 4, proposer, policy: new EagerPolicy() };
    });
    simulation.add({ prompt: makePrompt(1, 20), maxTokens: 104 });
    simulation.drain();
    const { draftTokens, acceptedTokens } = simulation.scheduler.stats().speculation;
    expect(reports.reduce((sum, [, samples]) => sum + samples, 0)).toBe(draftTokens - acceptedTokens);
    expect(new Set(reports.slice(0, -4).map(String))).toEqual(new Set(["0,4", "1,3", "2,2", "3,1"]));
  });

  test.each([false, true])("a copy of the model drafts its seeded tokens exactly (recurrent: %s)", (isRecurrent) => {
    const simulation = new Simulation({}, loop, always(draftModel({ isRecurrent, catchUpTokens: 30 })));
    for (const stream of [1, 2, 3]) simulation.add({ prompt: makePrompt(stream, 50), maxTokens: 100 });
    simulation.drain();
    const { draftTokens, acceptedTokens } = simulation.scheduler.stats().speculation;
    expect(acceptedTokens).toBeGreaterThan(250);
    expect(acceptedTokens).toBe(draftTokens);
  });

  test("a draft model frees each sequence's blocks, and hits its own prefix cache", () => {
    let draft: ReturnType<typeof createDraftModel>;
    const simulation = new Simulation({}, loop, (simulation) => {
      draft = createDraftModel(simulation, { blockCount: 20, maxSequences: 1, prefixCacheTokens: 8192 });
      return { maxTokens: 16, policy: new EagerPolicy(), proposer: draft.proposer };
    });
    const busyMs = [1, 2, 3, 3].map((stream) => {
      const before = draft.executor.busyMs;
      simulation.add({ prompt: makePrompt(stream, 250), maxTokens: 10 });
      simulation.drain();
      return draft.executor.busyMs - before;
    });
    expect(busyMs[2]).toBeCloseTo(busyMs[0]);
    expect(busyMs[3]).toBeLessThan(busyMs[0] / 2);
  });
});

describe("in simulated time, with noise and a host that drifts", () => {
  const countRows = (chunks) => chunks.reduce((sum, { length }) => sum + length, 0);
  const hasDrafts = (chunks) => chunks.some(({ draftSamples }) => draftSamples);
  const MACHINES: Record<string, CostModel & { loop: typeof runStep }> = {
    "a CPU": { loop: runStep, hostMs: () => 0.05, deviceMs: (chunks) => Math.hypot(8, 0.7 * countRows(chunks)) },
    "a CPU that is bound by compute": { loop: runStep, hostMs: () => 0, deviceMs: (chunks) => countRows(chunks) },
    // Waiting for a step's tokens costs it a fifth more, and so does leaving its CUDA graph.
    "a GPU": {
      loop: runOverlappedStep,
      hostMs: () => 1,
      deviceMs: (chunks) => Math.hypot(5, 0.03 * countRows(chunks)) + Number(hasDrafts(chunks)),
    },
  };

  function measureMs(machine: string, batch: number, drafts?: DraftsFactory): number {
    const { loop, hostMs, deviceMs } = MACHINES[machine];
    const simulation = new Simulation({ maxBatchSize: batch, blockCount: 512, blockSize: 64 }, loop, drafts);
    const random = seededRandom(batch);
    // The verdict must not depend on the noise, so the clock that it is taken from has none.
    let noiseMs = 0;
    let drift = 0;
    simulation.executor.costs = {
      hostMs,
      deviceMs(chunks) {
        drift = 0.99 * drift + 0.03 * (random() - 0.5);
        const extraMs = deviceMs(chunks) * (drift + 0.1 * (random() - 0.5) + (random() < 0.01 ? 3 : 0));
        noiseMs += extraMs;
        return deviceMs(chunks) + extraMs;
      },
    };
    for (let index = 0; index < Math.max(batch, 3); index++) {
      simulation.add({ prompt: makePrompt(index, 4), maxTokens: 130 });
    }
    simulation.drain();
    return simulation.executor.elapsedMs - noiseMs;
  }

  const LOADS = Object.keys(MACHINES).flatMap((machine) => [1, 4, 24].map((batch) => [machine, batch] as const));

  test.each(LOADS)("on %s at batch %i, no proposer costs 3 percent", (machine, batch) => {
    const plainMs = measureMs(machine, batch);
    for (const [chance, claimed] of [
      [0, 0.95],
      [0.15, 0.15],
      [0.5, 0.9],
      [0.9, 0.9],
    ]) {
      expect(measureMs(machine, batch, oracle(chance, claimed)) / plainMs, `chance ${chance}`).toBeLessThan(1.03);
    }
  });

  test("where rows are free, tokens with next to no chance are still left out", () => {
    const simulation = new Simulation({}, runStep, oracle(0.2));
    simulation.executor.costs = { hostMs: () => 0, deviceMs: () => 5 };
    simulation.add({ prompt: makePrompt(1, 4), maxTokens: 130 });
    simulation.drain();
    const { drafts, draftTokens } = simulation.scheduler.stats().speculation;
    expect(drafts).toBeGreaterThan(80);
    expect(draftTokens / drafts).toBeLessThan(3);
  });

  test.each([
    ["a CPU", 1, 3.5],
    ["a CPU", 4, 1.6],
    ["a GPU", 1, 3.5],
    ["a GPU", 24, 2.2],
  ])("on %s at batch %i, good drafts are at least %d times as fast", (machine, batch, speedup) => {
    expect(measureMs(machine, batch) / measureMs(machine, batch, oracle(0.9))).toBeGreaterThan(speedup);
  });
});
