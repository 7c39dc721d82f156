// Copies, refuses and defaults the flags of a command that has several modes.
import { Command } from "commander";
import { InputError } from "../../errors.ts";

/**
 * Gives `command` the flags that `add` would, none of them required, less those in `except` and those that it has.
 * Returns their names.
 */
export function copyFlags(command: Command, add: (source: Command) => void, except: string[] = []): string[] {
  const source = new Command();
  add(source);
  const taken = [...except, ...command.options.map(({ long }) => long)];
  const copied = source.options.filter(({ long }) => !taken.includes(long));
  for (const option of copied) command.addOption(option.makeOptionMandatory(false));
  return copied.map((option) => `--${option.name()}`);
}

/** Refuses the first of the flags `names` that was given. `cause` follows its name. */
export function refuseFlags(command: Command, names: string[], cause: string): void {
  for (const option of command.options) {
    if (names.includes(`--${option.name()}`) && command.getOptionValueSource(option.attributeName()) === "cli")
      throw new InputError(`${option.long} ${cause}`);
  }
}

/** For defaults that depend on the mode, and so are known only after parsing. */
export function applyDefaults(command: Command, defaults: object): void {
  for (const [name, value] of Object.entries(defaults))
    if (command.getOptionValue(name) === undefined) command.setOptionValueWithSource(name, value, "default");
}
