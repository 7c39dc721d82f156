import type { Command } from "commander";
import { InputError } from "../../errors.ts";

/** Refuses the first of the flags `names` that was given. `cause` follows its name. */
export function refuseFlags(command: Command, names: string[], cause: string): void {
  for (const option of command.options) {
    if (names.includes(`--${option.name()}`) && command.getOptionValueSource(option.attributeName()) === "cli")
      throw new InputError(`${option.long} ${cause}`);
  }
}
