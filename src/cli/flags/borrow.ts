import { Command } from "commander";

/**
 * Gives `command` the flags that `add` would, none of them required, less those in `except` and those that it has.
 * Returns their names.
 */
export function borrowFlags(command: Command, add: (lender: Command) => void, except: string[] = []): string[] {
  const lender = new Command();
  add(lender);
  const taken = [...except, ...command.options.map(({ long }) => long)];
  const borrowed = lender.options.filter(({ long }) => !taken.includes(long));
  for (const option of borrowed) command.addOption(option.makeOptionMandatory(false));
  return borrowed.map((option) => `--${option.name()}`);
}
