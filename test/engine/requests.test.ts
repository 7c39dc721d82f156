import { setImmediate as nextTurn } from "node:timers/promises";
import { describe, expect, test, vi } from "vitest";
import type { RequestUpdate } from "../../src/engine/output-processor.ts";
import { CUES, collect, scriptedEngine } from "./scripted-engine.ts";

const { signal } = new AbortController();

describe.each([
  ["a failed step", CUES.failStep, 1000, /The engine failed: the device fell over/],
  ["a dead thread", CUES.exit, 1000, /thread exited with code 7/],
  ["a stalled step", CUES.hang, 20, /stalled: no layer of a 8-token step finished in 1.2 s/],
])("%s", (_, cue, watchdogTickMs, message) => {
  test.each([false, true])(
    "ends every open request once, and later calls fail at once (overlap: %s)",
    async (overlap) => {
      const { engine, pipe } = await scriptedEngine({ watchdogTickMs, overlap });
      const updates = Array.from({ length: 20 }, (): RequestUpdate[] => []);
      for (const [index, own] of updates.entries()) {
        const request = await engine.processInput({ tokenIds: [index === 3 ? cue - 5 : index] }, {});
        engine.addRequest(request, { signal, onUpdate: (update) => own.push(update) });
      }
      const beyondTheWindow = await pipe.generate(Array(100).fill({ tokenIds: [1] }));
      await expect(pipe.generate({ tokenIds: [1] })).rejects.toThrow(message);
      await expect(engine.stats()).rejects.toThrow(message);
      await engine.close();

      const failed = { finishReason: "error", error: expect.stringMatching(message) };
      expect(beyondTheWindow).toMatchObject(Array(100).fill(failed));
      for (const own of updates) expect(own.filter((update) => update.result)).toMatchObject([{ result: failed }]);
      expect(updates[0]?.at(-1)?.result?.tokenIds).toEqual([1, 2, 3, 4, 5]);
    },
  );
});

test("a failure with lazy prompts still unread makes the call throw", async () => {
  const { pipe } = await scriptedEngine();
  function* endless() {
    for (;;) yield { tokenIds: [CUES.failStep] };
  }
  await expect(pipe.generate(endless())).rejects.toThrow(/the device fell over/);
});

test("a request aborted at once ends once, and never inside the call", async () => {
  const { engine } = await scriptedEngine();
  const onUpdate = vi.fn();
  engine.addRequest(await engine.processInput({ tokenIds: [1] }, {}), { signal: AbortSignal.abort(), onUpdate });
  expect(onUpdate).not.toHaveBeenCalled();
  await nextTurn();
  expect(await engine.stats()).toMatchObject({ steps: 0, waiting: 0 });
  expect(onUpdate.mock.calls).toMatchObject([[{ result: { finishReason: "aborted" } }, 0]]);
});

test("a prompt aborted while it is being processed ends once, and never reaches the worker", async () => {
  const { engine, worker } = await scriptedEngine();
  const posted = vi.spyOn(worker, "postMessage");
  const controller = new AbortController();
  function* abortAfterFirst() {
    yield { tokenIds: [1] };
    controller.abort();
  }
  const updates = await collect(engine.stream(abortAfterFirst(), { signal: controller.signal }));
  expect(updates).toMatchObject([{ result: { finishReason: "aborted" } }]);
  expect(posted).not.toHaveBeenCalled();
});

test("a prompt that is too long keeps its token count and all its choices", async () => {
  const { engine } = await scriptedEngine();
  const failed = { finishReason: "error", error: expect.stringMatching(/context length of 500000.*sessionLen/) };
  expect(await engine.generate({ tokenIds: [1, 2], minTokens: 499_999, n: 2 })).toMatchObject([
    { ...failed, promptTokens: 2, choices: [failed, failed] },
  ]);
});

test("reset forgets prefixes and counters, and is refused while requests are open", async () => {
  const { engine, pipe } = await scriptedEngine();
  const prompt = { tokenIds: Array(40).fill(1), maxTokens: 1 };
  expect(await pipe.generate([prompt, prompt])).toMatchObject([{ cachedTokens: 0 }, { cachedTokens: 32 }]);
  expect(await engine.stats()).toMatchObject({ steps: 1, prefixHitTokens: 32, cachedBlocks: 2, peakHeldBlocks: 4 });
  await engine.reset();
  expect(await engine.stats()).toMatchObject({ steps: 0, executorMs: 0, cachedBlocks: 0, peakUsedBlocks: 0 });
  expect(await pipe.generate(prompt)).toMatchObject([{ cachedTokens: 0 }]);

  const endless = await engine.processInput({ tokenIds: [1] }, {});
  await new Promise((onUpdate) => engine.addRequest(endless, { signal, onUpdate }));
  await expect(engine.reset()).rejects.toThrow(/1 requests open/);
});

test("a step that outlasts its requests is collected before a reset, and counted with the earlier run", async () => {
  const { engine, pipe } = await scriptedEngine({ overlap: true, eosTokenIds: [5] });
  expect(await pipe.generate({ tokenIds: [1] })).toMatchObject([{ tokenIds: [2, 3, 4, 5], finishReason: "stop" }]);
  await engine.reset();
  expect(await pipe.generate({ tokenIds: [10], maxTokens: 3 })).toMatchObject([{ tokenIds: [11, 12, 13] }]);
  const stats = await engine.stats();
  // The scripted device counts a millisecond a step.
  expect(stats).toMatchObject({ steps: 3, outputTokens: 3, deviceMs: 3 });
  expect(stats.activeMs).toBeGreaterThanOrEqual(stats.executorMs + stats.schedulingMs);
});
