import { expect, test } from "vitest";
import type { Result } from "../../src/index.ts";
import { EXPECTED, engineOn, expectAnswers, fixtureModel, promptOfCase } from "./generation-fixtures.ts";

test("a 160k-token prompt gets transformers' answer, while short requests stream a token in every step", async () => {
  const { engine, pipe } = await engineOn(fixtureModel(EXPECTED.long), { sessionLen: 160_000, cacheBlockSeqLen: 64 });
  let result: Result | undefined;
  const long = pipe.generate(promptOfCase(EXPECTED.long)).then((results) => ([result] = results));
  let shortTokens = 0;
  // Two at a time, so that one runs while the other is replaced.
  const chat = async (maxTokens) => {
    while (!result) {
      for await (const { tokenIds } of pipe.stream({ tokenIds: [1, 2, 3], maxTokens, ignoreEos: true })) {
        if (!result) shortTokens += tokenIds.length;
      }
    }
  };
  await Promise.all([long, chat(150), chat(230)]);
  // The last bit of a 32-bit frequency, times such a position, is thousandths of a radian.
  expectAnswers(result, EXPECTED.long, 0.05);
  const { steps, recomputedTokens } = await engine.stats();
  expect(shortTokens).toBeGreaterThan(steps);
  expect(recomputedTokens).toBe(0);
});
