import { InputError } from "../../errors.ts";

/** The model that the user named, or the server's only one. */
export function chooseModel(served: readonly string[], asked: string | undefined): string {
  const [only, ...others] = served;
  if (asked !== undefined) return asked;
  if (only === undefined) throw new InputError("The server lists no model. Name one with --model.");
  if (others.length === 0) return only;
  throw new InputError(`The server has several models. Choose one with --model:\n  ${served.join("\n  ")}`);
}
