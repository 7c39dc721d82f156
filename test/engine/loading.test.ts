import { expect, onTestFinished, test } from "vitest";
import { pipeline } from "../../src/index.ts";
import { tinyModel } from "../support/tiny-model.ts";

const countWorkers = () => process.report.getReport().workers.length;

test("a signal stops loading, rejects with its reason, and leaves no thread", async () => {
  const [controller, reason, before] = [new AbortController(), new Error("mine"), countWorkers()];
  let reports = 0;
  const onProgress = () => {
    reports++;
    controller.abort(reason);
  };
  await expect(pipeline(tinyModel("llama3"), { signal: controller.signal, onProgress })).rejects.toBe(reason);
  await expect.poll(countWorkers, { timeout: 20_000 }).toBe(before);
  expect(reports).toBe(1);
  await expect(pipeline(tinyModel("llama3"), { signal: controller.signal })).rejects.toBe(reason);
  await expect(pipeline(tinyModel("llama3"), { signal: 1 })).rejects.toThrow("signal must be an AbortSignal");
});

test("once it is loaded, the signal has no effect, and tokens are counted as generate counts them", async () => {
  const controller = new AbortController();
  const pipe = await pipeline(tinyModel("llama3"), { signal: controller.signal, sessionLen: 128 });
  onTestFinished(pipe.close);
  controller.abort();
  for (const prompt of [
    "Why is the sky blue?",
    { messages: [{ role: "user", content: "Why?" }] },
    { tokenIds: [1, 2] },
  ]) {
    const [{ promptTokens, outputTokens }] = await pipe.generate(prompt, { maxTokens: 1 });
    expect([await pipe.countTokens(prompt), outputTokens]).toEqual([promptTokens, 1]);
  }
  expect(await pipe.countTokens("why ".repeat(5000))).toBeGreaterThanOrEqual(5000);
});
