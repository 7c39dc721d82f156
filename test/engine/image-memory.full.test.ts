import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { tinyModel, VISION_IMAGES } from "../support/tiny-model.ts";

const PADDING_KIB = 20;

async function measurePeak(call: string, count: number): Promise<number> {
  const args = [
    packagePath("test/engine/image-memory.mjs"),
    tinyModel("llava"),
    VISION_IMAGES[0],
    call,
    `${count}`,
    `${PADDING_KIB}`,
  ];
  const { finished, peakKib } = JSON.parse((await promisify(execFile)(process.execPath, args)).stdout);
  expect(finished).toBe(count);
  return peakKib;
}

// The peak does grow, by garbage that the threads have yet to collect, and by the results that `generate` returns.
test.each(["generate", "stream"])("9,000 more images through %s add under half of their files' size", async (call) => {
  const few = await measurePeak(call, 1000);
  expect((await measurePeak(call, 10_000)) - few).toBeLessThan((9000 * PADDING_KIB) / 2);
});
