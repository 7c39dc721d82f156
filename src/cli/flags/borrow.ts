import { Command, type Option } from "commander";
import { InputError } from "../../errors.ts";

/** Gives `command` the flags that `add` would, none of them required, less those in `except` and those that it has. */
export function borrowFlags(command: Command, add: (lender: Command) => void, except: string[] = []): Option[] {
  const lender = new Command();
  add(lender);
  const taken = [...except, ...command.options.map(({ long }) => long)];
  const borrowed = lender.options.filter(({ long }) => !taken.includes(long));
  for (const option of borrowed) command.addOption(option.makeOptionMandatory(false));
  return borrowed;
}

/** Refuses the first of `options` that was given. `cause` follows its name. */
export function refuseFlags(command: Command, options: Option[], cause: string): void {
  const given = options.find((option) => command.getOptionValueSource(option.attributeName()) === "cli");
  if (given) throw new InputError(`${given.long} ${cause}`);
}
