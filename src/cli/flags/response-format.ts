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

export async function readFormatFlags(flags: FormatFlags): Promise<ResponseFormat | undefined> {
  const { jsonSchema, regex, choice, grammar } = flags;
  const { readText } = await import("../../engine/models/read-file.ts");
  if (regex !== undefined) return { type: "regex", pattern: regex };
  if (choice) return { type: "choice", choices: choice };
  if (grammar !== undefined) return { type: "grammar", grammar: await readText(grammar) };
  if (jsonSchema === undefined) return undefined;
  const text = jsonSchema.trimStart().startsWith("{") ? jsonSchema : await readText(jsonSchema);
  let schema: unknown;
  try {
    schema = JSON.parse(text);
  } catch (error) {
    throw new InputError(`--json-schema is not valid JSON: ${messageOf(error)}`);
  }
  if (!isObject(schema)) throw new InputError(`--json-schema must be a JSON object, not ${describeValue(schema)}.`);
  return { type: "json_schema", json_schema: { schema } };
}
