import { type Fields, isObject, objectsIn, resolveRef } from "../json.ts";

/** A schema may refer to itself, or ask for huge values. */
const MOST = { values: 1000, depth: 12, length: 1000 };
const FORMATS = new Map([
  ["date", "2025-01-01"],
  ["date-time", "2025-01-01T00:00:00Z"],
  ["time", "00:00:00Z"],
  ["email", "a@example.com"],
  ["uri", "https://example.com/"],
  ["uuid", "00000000-0000-4000-8000-000000000000"],
]);

const bounded = (length: unknown, fallback: number) =>
  Math.max(0, Math.min(MOST.length, Number(length ?? fallback) || 0));

function exampleNumber({ minimum, maximum, exclusiveMinimum, exclusiveMaximum }: Fields): unknown {
  if (typeof exclusiveMinimum === "number" && typeof exclusiveMaximum === "number")
    return Math.min(exclusiveMinimum + 1, (exclusiveMinimum + exclusiveMaximum) / 2);
  if (typeof exclusiveMinimum === "number") return Math.min(exclusiveMinimum + 1, Number(maximum ?? Infinity));
  return minimum ?? maximum ?? (typeof exclusiveMaximum === "number" ? exclusiveMaximum - 1 : 1);
}

/** A small value that fits a JSON schema. It does not follow `pattern`, or keywords that combine schemas by "and". */
export function exampleOf(root: unknown): unknown {
  let values = 0;
  function build(schema: unknown, depth: number): unknown {
    if (!isObject(schema) || depth > MOST.depth || ++values > MOST.values) return {};
    const { $ref, type, properties, required } = schema;
    const inner = (child: unknown) => build(child, depth + 1);
    if (typeof $ref === "string") return inner(resolveRef(root, $ref));
    if ("const" in schema) return schema.const;
    if (Array.isArray(schema.enum)) return schema.enum[0];
    const options = objectsIn(schema.anyOf ?? schema.oneOf ?? schema.allOf);
    // Null ends a recursion.
    if (!properties && options.length > 0) return inner(options.find((each) => each.type === "null") ?? options[0]);
    const isShallow = depth < 3;
    switch ([type].flat()[0]) {
      case "string":
        return (
          FORMATS.get(String(schema.format)) ??
          "text".padEnd(bounded(schema.minLength, 0), "s").slice(0, bounded(schema.maxLength, MOST.length))
        );
      case "integer":
      case "number":
        return exampleNumber(schema);
      case "boolean":
        return true;
      case "null":
        return null;
      case "array":
        return Array.from({ length: bounded(schema.minItems, Number(isShallow)) }, () => inner(schema.items));
    }
    const isWanted = (name: string) => isShallow || [required].flat().includes(name);
    const wanted = Object.entries(Object(properties)).filter(([name]) => isWanted(name));
    return Object.fromEntries(wanted.map(([name, child]) => [name, inner(child)]));
  }
  return build(root, 0);
}

/** JSON whose properties have the wrong types. With no property to get wrong, it is not JSON at all. */
export function wrongExampleOf(schema: unknown): string {
  const example = exampleOf(schema);
  const entries = isObject(example) ? Object.entries(example) : [];
  if (entries.length === 0) return "{wrong}";
  return JSON.stringify(
    Object.fromEntries(entries.map(([name, value]) => [name, typeof value === "string" ? 0 : "wrong"])),
  );
}
