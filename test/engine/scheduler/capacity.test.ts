import { afterAll, expect, test } from "vitest";
import { tinyEngine, tinyPrompt } from "../tiny-engine.ts";

const { engine, close } = await tinyEngine({ sessionLen: 100, cacheBlockSeqLen: 16, cacheBlocks: 10 });
afterAll(close);

test.each([
  [100, {}, /100 tokens and an answer do not fit the context length of 100.*--session-len/],
  [90, { minTokens: 11 }, /90 tokens and an answer of at least 11 do not fit the context length/],
  [40, { beamWidth: 9 }, /40 tokens and 9 beams do not fit the whole cache of 160 tokens.*fewer beams/],
])("the refusal of a %i-token prompt with %o names the limit", async (length, settings, message) => {
  const [result] = await engine.generate({ tokenIds: tinyPrompt(0, length), ...settings });
  expect(result.error).toMatch(message);
});
