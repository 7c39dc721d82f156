import { Ajv2020 } from "ajv/dist/2020.js";
import addFormats from "ajv-formats";
import { seededRandom } from "../../../src/random.ts";

const object = (properties: object, more = {}) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
  ...more,
});
const [string, integer, number, boolean] = ["string", "integer", "number", "boolean"].map((type) => ({ type }));
const FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

const SCALARS = [
  string,
  integer,
  number,
  boolean,
  { type: ["string", "null"] },
  { type: "string", minLength: 2, maxLength: 5 },
  { type: "string", minLength: 17, maxLength: 35 },
  { type: "string", pattern: "^[A-Z]{2}-\\d{3,5}$" },
  { type: "string", pattern: "^(\\+\\d{1,3} )?\\(\\d{3}\\) \\d{3}-\\d{4}$" },
  { type: "string", pattern: '^["\\\\\\né-ü😀]+$', maxLength: 6 },
  { type: "string", pattern: "^[^a-z]{3}\\S\\W$" },
  { type: "string", pattern: "a" },
  { type: "integer", minimum: -17, maximum: 1203 },
  { type: "integer", exclusiveMinimum: 0 },
  { type: "integer", minimum: 0.5, exclusiveMaximum: 3 },
  { type: "number", minimum: 0, maximum: 1 },
  { type: "number", exclusiveMinimum: -2.5, exclusiveMaximum: -0.125 },
  { type: "number", exclusiveMinimum: 0.1, maximum: 0.11 },
  { enum: ["red", "green", 'say "hi"\n', "日本語", "", 1.5, null, [1], { a: true }] },
  { type: "string", enum: ["a", "ab", 7] },
  { const: "fixed" },
  ...FORMATS.map((format) => ({ type: "string", format })),
];

const STRUCTURES = [
  {},
  { type: "object" },
  { type: "array", items: integer, minItems: 2, maxItems: 4 },
  { type: "array", prefixItems: [boolean, { const: 3 }, string], items: false, minItems: 2 },
  { type: "array", prefixItems: [integer], items: boolean, minItems: 18, maxItems: 20 },
  { type: "object", additionalProperties: integer, minProperties: 1, maxProperties: 3 },
  { type: "object", propertyNames: { pattern: "^[a-c]{1,2}$" }, additionalProperties: boolean },
  object({ a: integer, ab: boolean }, { required: ["ab"], additionalProperties: { type: "null" } }),
  object({ a: boolean, b: boolean, c: boolean }, { required: [] }),
  object({ 'we"ird\\': boolean, ключ: integer, "": boolean, constructor: boolean }),
  { type: "object", required: ["unlisted"], additionalProperties: boolean },
  { anyOf: [integer, object({ x: number }), { type: "array", items: boolean }] },
  { oneOf: [object({ kind: { const: "cat" }, lives: integer }), object({ kind: { const: "dog" }, good: boolean })] },
  {
    allOf: [
      { properties: { n: { minimum: 3 } } },
      { type: "object", properties: { n: { type: "integer", maximum: 9 } }, required: ["n"] },
    ],
  },
  object({ value: integer, next: { anyOf: [{ $ref: "#" }, { type: "null" }] } }),
  {
    $defs: { "Tree node": object({ leaves: { type: "array", items: { $ref: "#/$defs/Tree%20node" }, maxItems: 2 } }) },
    $ref: "#/$defs/Tree%20node",
  },
];

/** An object of up to five properties, some optional, with arrays, unions and objects inside. */
function drawSchema(seed: number): object {
  const random = seededRandom(seed);
  const oneOf = <Item>(items: Item[]) => items[Math.floor(random() * items.length)];
  const drawObject = (depth: number) => {
    const names = ["id", "name", "name_2", "tags", "Größe"].filter(() => random() < 0.6);
    const properties = Object.fromEntries(names.map((name) => [name, draw(depth + 1)]));
    return object(properties, { required: names.filter(() => random() < 0.7) });
  };
  const draw = (depth: number): object =>
    depth > 2 || random() < 0.6
      ? oneOf(SCALARS)
      : oneOf([
          () => drawObject(depth),
          () => ({ type: "array", items: draw(depth + 1), minItems: oneOf([0, 1]), maxItems: oneOf([1, 3]) }),
          () => ({ anyOf: [draw(depth + 1), draw(depth + 1)] }),
        ])();
  return drawObject(0);
}

const WRITTEN = [...SCALARS, ...STRUCTURES];

/** One hundred schemas: each keyword that is enforced, and then seeded mixtures. */
export const SCHEMAS: object[] = [
  ...WRITTEN,
  ...Array.from({ length: 100 - WRITTEN.length }, (_, seed) => drawSchema(seed)),
];

const ajv = addFormats(new Ajv2020({ strict: false, logger: false }));

/** What Ajv finds wrong with an answer, if anything. */
export function findViolation(schema: object, text: string): string | undefined {
  try {
    return ajv.validate(schema, JSON.parse(text)) ? undefined : `${ajv.errorsText()}: ${text}`;
  } catch (error) {
    return `${error}: ${text}`;
  }
}

export const asFormat = (schema: object) => ({ type: "json_schema", json_schema: { schema } }) as const;
