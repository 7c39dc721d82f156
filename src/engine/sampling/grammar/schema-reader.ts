// Checks a JSON Schema's keywords, and flattens `$ref` and `allOf`.
import { isDeepStrictEqual } from "node:util";
import { z } from "zod";
import { describeValue, InputError } from "../../../errors.ts";
import { type Fields, isObject, resolveRef } from "../../../json.ts";

const MAX_REFERENCE_CHAIN = 32;

const TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"] as const;
export type JsonType = (typeof TYPES)[number];

const count = z.int().min(0);
const subschema = z.custom<Fields | boolean>((value) => isObject(value) || typeof value === "boolean", "not a schema");
const subschemas = z.array(subschema).min(1);

const KEYWORDS_BY_TYPE = {
  object: {
    properties: z.custom<Fields>(isObject, "not an object"),
    required: z.array(z.string()),
    additionalProperties: subschema,
    propertyNames: subschema,
    minProperties: count,
    maxProperties: count,
  },
  array: { items: subschema, prefixItems: subschemas, minItems: count, maxItems: count },
  string: {
    pattern: z.string().transform((pattern) => [pattern]),
    format: z.string(),
    minLength: count,
    maxLength: count,
  },
  number: {
    minimum: z.number(),
    maximum: z.number(),
    exclusiveMinimum: z.number(),
    exclusiveMaximum: z.number(),
    multipleOf: z.number().positive(),
  },
};

/** The keywords that are enforced. Parsing drops the rest, which are annotations unless they are listed below. */
const Keywords = z
  .object({
    ...KEYWORDS_BY_TYPE.object,
    ...KEYWORDS_BY_TYPE.array,
    ...KEYWORDS_BY_TYPE.string,
    ...KEYWORDS_BY_TYPE.number,
    type: z.preprocess((type) => [type].flat(), z.array(z.enum(TYPES)).min(1)),
    enum: z.array(z.unknown()).min(1),
    const: z.unknown(),
    anyOf: subschemas,
    oneOf: subschemas,
    allOf: subschemas,
    $ref: z.string(),
  })
  .partial();

const UNENFORCED = `not if then else uniqueItems contains minContains maxContains additionalItems
  unevaluatedItems patternProperties unevaluatedProperties dependencies dependentRequired dependentSchemas
  $dynamicRef $recursiveRef`.split(/\s+/);

/** The keywords of one schema, with those of its `$ref` and `allOf` merged in, `const` as an `enum`, and all patterns in a list. */
export type Schema = Omit<z.infer<typeof Keywords>, "$ref" | "allOf" | "const">;

/** `path` is a JSON pointer into the user's schema. */
export function schemaError(path: string, problem: string): InputError {
  return new InputError(`at ${path}, ${problem}`);
}

export function notEnforced(path: string, keyword: string, condition = ""): InputError {
  return schemaError(path, `the keyword ${keyword} cannot be enforced${condition && ` ${condition}`}. Remove it`);
}

/** Without `type`, the keywords say which types are meant. */
export function listTypes(schema: Schema): readonly JsonType[] {
  const implied = Object.entries(KEYWORDS_BY_TYPE).filter(([, keywords]) =>
    Object.keys(keywords).some((key) => key in schema),
  );
  return schema.type ?? (implied.length > 0 ? implied.map(([type]) => type as JsonType) : TYPES);
}

export function hasType(value: unknown, type: JsonType): boolean {
  if (type === "integer") return Number.isInteger(value);
  return type === (value === null ? "null" : Array.isArray(value) ? "array" : typeof value);
}

function intersectTypes(a: readonly JsonType[], b: readonly JsonType[]): JsonType[] {
  const allows = (types: readonly JsonType[], type: JsonType) =>
    types.includes(type) || (type === "integer" && types.includes("number"));
  return TYPES.filter((type) => allows(a, type) && allows(b, type));
}

const intersectValues = (a: unknown[], b: unknown[]) => a.filter((x) => b.some((y) => isDeepStrictEqual(x, y)));

/** A schema for the values that match both. */
export function merge(a: Schema, b: Schema, path: string): Schema {
  // These keywords apply to whatever the properties or prefix beside them leave out.
  for (const [rest, listed] of [
    ["additionalProperties", "properties"],
    ["items", "prefixItems"],
  ] as const) {
    const isWidened = (own: Schema, other: Schema) =>
      rest in own && Object.keys(other[listed] ?? {}).some((key) => !Object.hasOwn(own[listed] ?? {}, key));
    if (isWidened(a, b) || isWidened(b, a)) throw notEnforced(path, rest, `together with another schema's ${listed}`);
  }
  const merged: Fields = { ...a, ...b };
  for (const [key, first] of Object.entries(a)) {
    const second = merged[key];
    if (isDeepStrictEqual(first, second)) continue;
    if (key === "type") merged.type = intersectTypes(first as JsonType[], second as JsonType[]);
    else if (key === "enum") merged.enum = intersectValues(first as unknown[], second as unknown[]);
    else if (key === "required" || key === "pattern") merged[key] = [first, second].flat();
    else if (/^min|Minimum$/.test(key)) merged[key] = Math.max(first as number, second as number);
    else if (/^max|Maximum$/.test(key)) merged[key] = Math.min(first as number, second as number);
    else if (key === "properties") merged.properties = mergeProperties(first as Fields, second as Fields);
    else throw notEnforced(path, key, "twice for one value");
  }
  return merged;
}

function mergeProperties(a: Fields, b: Fields): Fields {
  const shared = Object.keys(a).filter((name) => Object.hasOwn(b, name));
  return { ...a, ...b, ...Object.fromEntries(shared.map((name) => [name, { allOf: [a[name], b[name]] }])) };
}

export class SchemaReader {
  readonly #root: unknown;

  constructor(root: unknown) {
    this.#root = root;
  }

  read(given: unknown, path: string, depth = 0): Schema {
    if (typeof given === "boolean") return given ? {} : { type: [] };
    if (!isObject(given)) throw schemaError(path, `${describeValue(given)} is not a schema`);
    if (depth > MAX_REFERENCE_CHAIN) throw schemaError(path, "$ref or allOf leads in a circle");
    // This is how zod writes `never`, and in version 3 an optional value.
    if (isDeepStrictEqual(given.not, {})) return { type: [] };
    const isOff = (key: string) => key === "uniqueItems" && given[key] === false;
    const refused = UNENFORCED.find((key) => key in given && !isOff(key));
    if (refused) throw notEnforced(path, refused);
    if ("$id" in given && given !== this.#root && JSON.stringify(given).includes('"$ref"')) {
      throw notEnforced(path, "$id", "as the base of a $ref");
    }
    const parsed = Keywords.safeParse(given);
    if (!parsed.success) {
      const keyword = String(parsed.error.issues[0]?.path[0]);
      throw schemaError(
        path,
        `the keyword ${keyword} cannot be ${describeValue(given[keyword])} in JSON Schema 2020-12`,
      );
    }
    const { $ref, allOf = [], const: only, ...own } = parsed.data;
    const parts = allOf.map((part, index) => this.read(part, `${path}/allOf/${index}`, depth + 1));
    if ($ref !== undefined) parts.unshift(this.read(this.#resolve($ref, path), $ref, depth + 1));
    if (only !== undefined) parts.push({ enum: [only] });
    return [...parts, own as Schema].reduce((a, b) => merge(a, b, path));
  }

  /** Whether it is certain that no value matches both. `oneOf` is then the same as `anyOf`. */
  areDisjoint(a: Schema, b: Schema, path: string, depth = 0): boolean {
    const fits = (value: unknown, schema: Schema) =>
      (schema.type ?? TYPES).some((type) => hasType(value, type)) &&
      intersectValues([value], schema.enum ?? [value]).length > 0;
    const values = a.enum ?? b.enum;
    if (values) return !values.some((value) => fits(value, a) && fits(value, b));
    const shared = intersectTypes(a.type ?? TYPES, b.type ?? TYPES);
    if (shared.some((type) => type !== "object") || depth > 2) return false;
    const readProperty = ({ properties = {}, additionalProperties = true }: Schema, name: string) =>
      this.read(Object.hasOwn(properties, name) ? properties[name] : additionalProperties, path);
    const discriminates = (name: string) =>
      this.areDisjoint(readProperty(a, name), readProperty(b, name), path, depth + 1);
    return shared.length === 0 || [...(a.required ?? []), ...(b.required ?? [])].some(discriminates);
  }

  #resolve(reference: string, path: string): unknown {
    const target = resolveRef(this.#root, reference);
    if (target !== undefined) return target;
    const problem = reference.startsWith("#/") ? "points at nothing" : "must point into this schema, as #/…";
    throw schemaError(path, `the $ref ${reference} ${problem}`);
  }
}
