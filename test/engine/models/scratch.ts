import { expect } from "vitest";
import { InputError } from "../../../src/errors.ts";
import { scratchFolder } from "../../bench/support.ts";
import { type ModelFixture, modelFixture, type TinyModelName, writeModel } from "../../support/tiny-model.ts";

/** A private copy of a tiny model, made after `change` has had its way with the recipe. */
export function changedModel(name: TinyModelName, change?: (fixture: ModelFixture) => void): string {
  const fixture = modelFixture(name);
  change?.(fixture);
  const folder = scratchFolder();
  writeModel(folder, fixture);
  return folder;
}

/** The message of the InputError that `attempt` must reject with. */
export async function refusal(attempt: Promise<unknown>): Promise<string> {
  const error = await attempt.then(
    () => "no error",
    (reason) => reason,
  );
  expect(error).toBeInstanceOf(InputError);
  return error.message;
}
