import { type Command, Option } from "commander";
import type { ResponseFormat } from "../../engine/types.ts";
import { describeValue, InputError, messageOf } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { collected } from "./values.ts";

export interface FormatFlags {
  jsonSchema?: string;
  regex?: string;
  choice?: string[];
  grammar?: string;
}

export function addFormatFlags(command: Command): void {
  const options = [
    new Option("--json-schema <schema>", "generate JSON that fits this schema: a file, or the schema itself"),
    new Option("--regex <pattern>", "generate text that matches this regular expression"),
    new Option("--choice <text>", "generate one of these texts; may be repeated").argParser(collected(String)),
    new Option("--grammar <file>", "generate text that fits this GBNF grammar"),
  ];
  command.optionsGroup("Structured output:");
  for (const option of options) {
    command.addOption(
      option.conflicts(options.filter((other) => other !== option).map((other) => other.attributeName())),
    );
  }
}

/** Gives the format that the flags ask for, if any, and the flag that has it. */
export async function readFormatFlags(
  flags: FormatFlags,
): Promise<{ format: ResponseFormat; flag: string } | undefined> {
  const { jsonSchema, regex, choice, grammar } = flags;
  const { readText } = await import("../../engine/models/read-file.ts");
  if (regex !== undefined) return { format: { type: "regex", pattern: regex }, flag: "--regex" };
  if (choice) return { format: { type: "choice", choices: choice }, flag: "--choice" };
  if (grammar !== undefined)
    return { format: { type: "grammar", grammar: await readText(grammar) }, flag: "--grammar" };
  if (jsonSchema === undefined) return undefined;
  const text = jsonSchema.trimStart().startsWith("{") ? jsonSchema : await readText(jsonSchema);
  let schema: unknown;
  try {
    schema = JSON.parse(text);
  } catch (error) {
    throw new InputError(`--json-schema is not valid JSON: ${messageOf(error)}`);
  }
  if (!isObject(schema)) throw new InputError(`--json-schema must be a JSON object, not ${describeValue(schema)}.`);
  return { format: { type: "json_schema", json_schema: { schema } }, flag: "--json-schema" };
}
