import { expect, test } from "vitest";
import { tinyEngine } from "./tiny-engine.ts";

test("a text that could never fit the context length is refused untokenized, and the others go on", async () => {
  const { pipe, close } = await tinyEngine();
  const huge = "a".repeat(50_000_000);
  const prompts = [huge, { messages: [{ role: "user", content: huge }] }, "Hello"];
  const results = await pipe.generate(prompts, { maxTokens: 3, ignoreEos: true });
  await close();
  expect(results.map((result) => result.finishReason)).toEqual(["error", "error", "length"]);
  expect(results[0].error).toMatch(/50000000 characters cannot fit the context length/);
});
