// OpenAI's `response_format`, and vLLM's `structured_outputs` and older `guided_*` fields.
import { z } from "zod";
import type { ResponseFormat } from "../../engine/types.ts";
import { type Fields, isObject, withoutNulls } from "../../json.ts";
import { invalidParam } from "../api-error.ts";
import { parseBody, stringArray } from "../parse-body.ts";
import { unsupportedParam } from "../unsupported.ts";

const object = z.custom<Fields>(isObject, { error: "an object" }).optional();
const checkedLater = z.unknown().optional();

export const FORMAT_FIELDS = {
  response_format: object,
  structured_outputs: object,
  guided_json: checkedLater,
  guided_regex: checkedLater,
  guided_choice: checkedLater,
  guided_grammar: checkedLater,
};

type FormatBody = z.output<z.ZodObject<typeof FORMAT_FIELDS>>;
/** `field` is the value's path in the request. */
type Reader = (value: unknown, field: string) => ResponseFormat | undefined;

const SCHEMA = z.custom<Fields | true>((value) => isObject(value) || value === true, { error: "a JSON Schema" });
const CHOICES = stringArray("an array of strings").refine(({ length }) => length > 0, { error: "at least one string" });
const TYPE = z.enum(["text", "json_object", "json_schema"], { error: "text, json_object or json_schema" });
/** A schema in a string has not been through the body's limits, and the engine refuses a longer one anyway. */
const SCHEMA_TEXT = z.string().max(2 ** 19, { error: `at most ${2 ** 19} characters` });

function readSchema(value: unknown, field: string): ResponseFormat {
  return { type: "json_schema", json_schema: { schema: parseBody(SCHEMA, value, field) } };
}

/** vLLM also takes a schema as a string of JSON. */
function readSchemaOrText(value: unknown, field: string): ResponseFormat {
  if (typeof value !== "string") return readSchema(value, field);
  try {
    return readSchema(JSON.parse(parseBody(SCHEMA_TEXT, value, field)), field);
  } catch (error) {
    throw error instanceof SyntaxError ? invalidParam(field, `is not valid JSON: ${error.message}`) : error;
  }
}

const readOpenAiFormat: Reader = (value, field) => {
  const { type: given, json_schema: wrapper, schema } = withoutNulls(value as Fields);
  const type = parseBody(TYPE, given, `${field}.type`);
  if (type === "json_schema")
    return readSchema(isObject(wrapper) ? wrapper.schema : undefined, `${field}.json_schema.schema`);
  if (type === "text") return undefined;
  // llama.cpp's clients put a schema here.
  return schema === undefined ? { type } : readSchema(schema, `${field}.schema`);
};

const READERS = {
  json: readSchemaOrText,
  json_object: (value, field) => (parseBody(z.boolean(), value, field) ? { type: "json_object" } : undefined),
  regex: (value, field) => ({ type: "regex", pattern: parseBody(z.string(), value, field) }),
  choice: (value, field) => ({ type: "choice", choices: parseBody(CHOICES, value, field) }),
  grammar: (value, field) => ({ type: "grammar", grammar: parseBody(z.string(), value, field) }),
} satisfies Record<string, Reader>;

/** vLLM's clients send its other options as false. */
const refuseOption: Reader = (value, field) => {
  if (value === false) return undefined;
  throw unsupportedParam(field, `takes only ${Object.keys(READERS).join(", ")} there`);
};

/** Gives the format that a request asks for, if any, and the field that has it. */
export function readResponseFormat(body: FormatBody): { format: ResponseFormat; field: string } | undefined {
  const options = Object.entries(withoutNulls(body.structured_outputs ?? {}));
  const candidates: [field: string, value: unknown, read: Reader][] = [
    ["response_format", body.response_format, readOpenAiFormat],
    ...options.map(([key, value]): [string, unknown, Reader] => [
      `structured_outputs.${key}`,
      value,
      Object.hasOwn(READERS, key) ? READERS[key as keyof typeof READERS] : refuseOption,
    ]),
    ["guided_json", body.guided_json, READERS.json],
    ["guided_regex", body.guided_regex, READERS.regex],
    ["guided_choice", body.guided_choice, READERS.choice],
    ["guided_grammar", body.guided_grammar, READERS.grammar],
  ];
  const [first, second] = candidates.flatMap(([field, value, read]) => {
    const format = value === undefined ? undefined : read(value, field);
    return format ? { format, field } : [];
  });
  if (first && second) throw invalidParam(second.field, `and ${first.field} both give a format. Send one of them`);
  return first;
}
