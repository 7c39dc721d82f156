import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { type TinyEngine, tinyEngine, tinyPrompt } from "./tiny-engine.ts";

const COUNT = 10_000;
const BLOCKS = 96;

let tiny: TinyEngine;
beforeAll(async () => {
  tiny = await tinyEngine({ cacheBlocks: BLOCKS, cacheBlockSeqLen: 16 });
});
afterAll(() => tiny.close());

const outputLength = (index: number) => 1 + (index % 3);

function* prompts(count: number) {
  for (let index = 0; index < count; index++) {
    const tokenIds = [...tinyPrompt(index % 4, 16 * (index % 2)), ...tinyPrompt(index, 1 + (index % 4))];
    yield { tokenIds, maxTokens: outputLength(index), ignoreEos: true };
  }
}

async function expectWholePool() {
  const { running, waiting, heldBlocks, cachedBlocks, freeBlocks } = await tiny.engine.stats();
  expect([running, waiting, heldBlocks, cachedBlocks + freeBlocks]).toEqual([0, 0, 0, BLOCKS]);
}

test("10,000 prompts pass through each call, with the same tokens", async () => {
  const batch = await tiny.pipe.generate(prompts(COUNT));
  expect(batch.map(({ outputTokens }) => outputTokens)).toEqual(
    Array.from({ length: COUNT }, (_, i) => outputLength(i)),
  );
  await expectWholePool();

  const streamed = batch.map((): number[] => []);
  let results = 0;
  for await (const { index, tokenIds, result } of tiny.pipe.stream(prompts(COUNT))) {
    streamed[index]?.push(...tokenIds);
    if (result) results++;
  }
  expect(results).toBe(COUNT);
  expect(streamed).toEqual(batch.map(({ tokenIds }) => tokenIds));
  await expectWholePool();
});

test("200 batches in a row, with some streams left early, leave no block held", async () => {
  for (let round = 0; round < 200; round++) {
    if (round % 3 === 0) {
      const endless = Array.from({ length: 8 }, (_, index) => ({ text: `round ${round}, ${index}`, ignoreEos: true }));
      for await (const _ of tiny.pipe.stream(endless)) break;
    } else {
      const reasons = (await tiny.pipe.generate(prompts(8))).map(({ finishReason }) => finishReason);
      expect(reasons).toEqual(Array(8).fill("length"));
    }
    await expectWholePool();
  }
});

function runProgram(program: string) {
  const options = { cwd: packagePath(), timeout: 60_000, env: { ...process.env, FORCE_COLOR: "0" } };
  return promisify(execFile)(process.execPath, ["--input-type=module", "-e", program], options);
}

test.each([
  ["never closed", ""],
  ["closed", "await pipe.close();"],
])("a program whose pipeline is %s exits unaided, and not before its results", async (_, ending) => {
  const program = `
    import { pipeline } from "llmbench";
    const pipe = await pipeline(${JSON.stringify(tinyModel("llama3"))}, { threads: 2 });
    for await (const _ of pipe.stream(["one", "two"], { ignoreEos: true })) break;
    const [result] = await pipe.generate("three", { maxTokens: 50, ignoreEos: true });
    ${ending}
    console.log(result.outputTokens);`;
  expect(await runProgram(program)).toEqual({ stdout: "50\n", stderr: "" });
});

test("a program exits unaided if its first image is cancelled before it is read", async () => {
  const program = `
    import { pipeline } from "llmbench";
    const pipe = await pipeline(${JSON.stringify(tinyModel("smolvlm"))}, { threads: 1 });
    const messages = [{ role: "user", content: [{ type: "image", image: "photo.png" }] }];
    await pipe.countTokens({ messages }, { signal: AbortSignal.abort() }).catch(({ name }) => console.log(name));`;
  expect(await runProgram(program)).toEqual({ stdout: "AbortError\n", stderr: "" });
});
