import { expect, test } from "vitest";
import { FieldError } from "../../src/engine/field-error.ts";
import { checkConflicts, checkSettings } from "../../src/engine/settings.ts";
import { InputError } from "../../src/index.ts";
import { toApiError } from "../../src/server/api-error.ts";
import { scriptedEngine } from "./scripted-engine.ts";

const LIMITS = { vocabSize: 10, hiddenSize: 1, hasTokenizer: false };

async function catchFieldError(action: () => unknown): Promise<FieldError> {
  const error = await Promise.resolve()
    .then(action)
    .catch((thrown) => thrown);
  expect(error).toBeInstanceOf(FieldError);
  return error;
}

test("the library gets an InputError in its own spelling, with the field as data", async () => {
  const error = await catchFieldError(() => checkSettings({ minTokens: 3, maxTokens: 2 }, LIMITS));
  expect(error).toBeInstanceOf(InputError);
  expect(error).toMatchObject({
    name: "InputError",
    field: "minTokens",
    message: "minTokens (3) is above maxTokens (2).",
  });
});

test("a protocol renames every field, wherever it stands in the message", async () => {
  const error = await catchFieldError(() => checkConflicts({ beamWidth: 2, temperature: 1 }));
  expect(toApiError(error, { temperature: "heat" })).toMatchObject({
    kind: "invalid",
    field: "heat",
    message: "A beam search does not sample. Set heat to 0, or beam_width to 1.",
  });
});

test("a caller's value is never renamed, even if it looks like a field", async () => {
  const error = await catchFieldError(() => checkSettings({ topK: { topP: 1 } }, LIMITS));
  expect(toApiError(error).message).toBe("top_k must be a whole number of at least 0, not { topP: 1 }.");
});

test("an engine option is the server's flag to a client, and both spellings in the library", async () => {
  const error = await catchFieldError(() => checkSettings({ stop: "end" }, LIMITS));
  expect(error.message).toMatch(/Name one with tokenizer \(--tokenizer\)\.$/);
  expect(toApiError(error).message).toMatch(/Name one with the server's --tokenizer\.$/);
});

test("too many beams name the limit to raise, and no field", async () => {
  const { engine } = await scriptedEngine({ maxBatchSize: 2 });
  const error = await catchFieldError(() => engine.processInput({ tokenIds: [1] }, { beamWidth: 3 }));
  expect(toApiError(error)).toMatchObject({
    field: undefined,
    message: "3 beams do not fit a step of 2 sequences. Use fewer, or raise the server's --max-batch-size.",
  });
});
