import { expect, onTestFinished, test } from "vitest";
import { pipeline } from "../../../src/index.ts";
import { tinyModel } from "../../support/tiny-model.ts";
import { asFormat, findViolation, SCHEMAS } from "./schemas.ts";

test.each([
  // Random weights reach every corner of a grammar, and this tokenizer is SentencePiece's kind.
  ["a tiny model", () => tinyModel("llama2")],
  ["SmolLM2", () => "HuggingFaceTB/SmolLM2-135M-Instruct"],
])("1,000 answers of %s to 100 schemas, at temperature 1, pass Ajv unless they are cut off", async (name, model) => {
  const pipe = await pipeline(model());
  onTestFinished(() => pipe.close());
  const prompts = SCHEMAS.map((schema, index) => ({
    messages: [{ role: "user", content: "Give a short example of JSON." }],
    responseFormat: asFormat(schema),
    seed: 10 * index,
  }));
  const results = await pipe.generate(prompts, { temperature: 1, n: 10, maxTokens: 256 });
  const answers = results.flatMap(({ choices }, index) =>
    choices.map((choice) => ({ ...choice, schema: SCHEMAS[index] })),
  );
  const whole = answers.filter(({ finishReason }) => finishReason !== "length");
  console.log(`${name}: ${answers.length - whole.length} of ${answers.length} answers were cut off`);
  expect(answers).toHaveLength(1000);
  expect(whole.flatMap(({ schema, text, error }) => error ?? findViolation(schema, text) ?? [])).toEqual([]);
  expect(whole.length).toBeGreaterThan(700);
});
