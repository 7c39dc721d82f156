import { Command } from "commander";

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
