import { describe, expect, test } from "vitest";
import type { Step } from "../../../src/engine/executor.ts";
import { makePrompt, Simulation } from "./simulation.ts";

const lengths = (step: Step) => step.chunks.map((chunk) => chunk.length);

describe("the token budget", () => {
  function stepsBesideThreeDecodes(config: ConstructorParameters<typeof Simulation>[0], prompts: number[]) {
    const simulation = new Simulation(config);
    for (let index = 0; index < 3; index++) simulation.add({ prompt: [index], maxTokens: 100 });
    simulation.step();
    const added = prompts.map((length, index) => simulation.add({ prompt: makePrompt(index, length), maxTokens: 1 }));
    const steps: number[][] = [];
    while (added.some((request) => !request.outcome)) steps.push(lengths(simulation.step()));
    return steps;
  }

  test("is every decode and then 256 prompt tokens, long prompts split and short ones fused", () => {
    expect(stepsBesideThreeDecodes({}, [300, 100, 200])).toEqual([
      [1, 1, 1, 256],
      [1, 1, 1, 44, 100, 112],
      [1, 1, 1, 88],
    ]);
  });

  test("counts the decodes too under numTokensPerIter", () => {
    expect(stepsBesideThreeDecodes({ numTokensPerIter: 64 }, [100])).toEqual([
      [1, 1, 1, 61],
      [1, 1, 1, 39],
    ]);
  });

  test("rises to finish a prompt within maxPrefillIters", () => {
    expect(stepsBesideThreeDecodes({ numTokensPerIter: 64, maxPrefillIters: 2 }, [1001])).toEqual([
      [1, 1, 1, 501],
      [1, 1, 1, 500],
    ]);
  });

  test("is 8,192 tokens on a GPU, decodes included, at any context", () => {
    const config = { backend: "cuda", sessionLen: 20_000, blockCount: 2000 } as const;
    expect(stepsBesideThreeDecodes(config, [17_000]).map((step) => step[3])).toEqual([8189, 8189, 622]);
  });

  test("is shared with short prompts that arrive behind a long one, in their order", () => {
    const steps = stepsBesideThreeDecodes({ sessionLen: 4000, blockCount: 1000 }, [3000, 100, 200, 2500, 10]);
    expect(steps.slice(0, 5).map((step) => step.slice(3))).toEqual([
      [256],
      [100, 28, 128],
      [128, 128],
      [44, 212],
      [256],
    ]);
  });

  test("shrinks at long contexts", () => {
    const simulation = new Simulation({ sessionLen: 20_000, blockCount: 2000 });
    simulation.add({ prompt: makePrompt(0, 17_000), maxTokens: 1 });
    const chunks = simulation.drain().flatMap((step) => step.chunks);
    const lengthAt = (position: number) => chunks.find((chunk) => chunk.start >= position)?.length;
    expect([lengthAt(4096), lengthAt(8192), lengthAt(16_384)]).toEqual([256, 128, 64]);
  });
});

describe("limits on length", () => {
  test.each([
    ["the context length", { sessionLen: 50 }, 10],
    ["the pool, whose last token needs no slot", { blockCount: 3 }, 9],
  ])("maxTokens is cut to %s", (_, config, outputTokens) => {
    const simulation = new Simulation(config);
    const request = simulation.add({ prompt: makePrompt(0, 40), maxTokens: 1000 });
    simulation.drain();
    expect([request.outcome?.reason, request.tokenIds.length]).toEqual(["length", outputTokens]);
  });

  test.each([{ prompt: makePrompt(0, 50) }, { prompt: makePrompt(0, 40), minTokens: 11 }])(
    "a prompt that leaves no capacity for its output is rejected",
    (request) => {
      const { outcome } = new Simulation({ sessionLen: 50 }).add(request);
      expect(outcome).toEqual({ reason: "error", error: expect.stringMatching(/does not fit/) });
    },
  );
});

describe("the prefix cache", () => {
  function cachedTokensOfSecond(config: object, first: number[], second: number[], prefixSalt = 0) {
    const simulation = new Simulation(config);
    simulation.add({ prompt: first, maxTokens: 1 });
    simulation.drain();
    const request = simulation.add({ prompt: second, maxTokens: 1, prefixSalt });
    simulation.drain();
    return request.cachedTokens;
  }

  test("gives whole blocks, and never the last token", () => {
    expect(cachedTokensOfSecond({}, makePrompt(0, 40), makePrompt(0, 70))).toBe(32);
    expect(cachedTokensOfSecond({}, makePrompt(0, 64), makePrompt(0, 64))).toBe(48);
  });

  test("keeps a prefix's start when it is over its cap, and nothing when it is off", () => {
    expect(cachedTokensOfSecond({ prefixCacheTokens: 32 }, makePrompt(0, 100), makePrompt(0, 100))).toBe(32);
    expect(cachedTokensOfSecond({ prefixCacheTokens: 0 }, makePrompt(0, 100), makePrompt(0, 100))).toBe(0);
  });

  test("shares nothing between salts", () => {
    expect(cachedTokensOfSecond({}, makePrompt(0, 100), makePrompt(0, 100), 1)).toBe(0);
  });

  test("does not give a block whose tokens followed another prefix", () => {
    const [a, b, c] = [makePrompt(0, 16), makePrompt(1, 16), makePrompt(2, 16)];
    expect(cachedTokensOfSecond({}, [...a, ...b, ...c], [...a, ...c, 0])).toBe(16);
  });

  test("serves a prompt from one earlier in the same step", () => {
    const simulation = new Simulation({});
    for (let copy = 0; copy < 2; copy++) simulation.add({ prompt: makePrompt(0, 70), maxTokens: 1 });
    expect(lengths(simulation.step())).toEqual([70, 6]);
  });
});

test("a request cancelled in flight gives up its blocks at once, and gets no more tokens", () => {
  const simulation = new Simulation({});
  const request = simulation.add({ prompt: makePrompt(0, 40) });
  simulation.step(() => {
    simulation.cancel(request);
    expect([request.outcome, simulation.scheduler.stats().heldBlocks]).toEqual([{ reason: "aborted" }, 0]);
  });
  expect([request.outcome, request.tokenIds]).toEqual([{ reason: "aborted" }, []]);
});

test("under pressure the youngest request waits, and the oldest gains a token in every step", () => {
  const simulation = new Simulation({ blockCount: 12 });
  for (let index = 0; index < 64; index++) simulation.add({ prompt: [index], stopsAt: 1 });
  simulation.drain();
  const requests = [0, 1, 2].map((stream) => simulation.add({ prompt: makePrompt(stream, 40), stopsAt: 50 }));
  for (let step = 0; step < 50; step++) simulation.step();
  expect(requests.map(({ tokenIds }) => tokenIds.length)).toEqual([50, 50, 25]);
});
