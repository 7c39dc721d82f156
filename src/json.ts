import { unescape as percentDecode } from "node:querystring";

export type Fields = Record<string, unknown>;

export function isObject(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Empty for anything but a string. */
export function asText(value: unknown): string {
  return typeof value === "string" ? value : "";
}

/** The objects in a list. Anything but a list has none. */
export function objectsIn(list: unknown): Fields[] {
  return Array.isArray(list) ? list.filter(isObject) : [];
}

/** `JSON.parse` accepts any depth, but `JSON.stringify` and other recursive code would overflow the stack. */
const MAX_DEPTH = 500;

function isWithinDepth(levels: number, value: unknown): boolean {
  if (typeof value !== "object" || value === null) return true;
  return levels > 0 && Object.values(value).every((inner) => isWithinDepth(levels - 1, inner));
}

/** Whether a value that was parsed from `length` characters is safe to walk. */
export function isShallow(value: unknown, length: number): boolean {
  return length <= 2 * MAX_DEPTH || isWithinDepth(MAX_DEPTH, value);
}

/** Gives undefined if `text` is not JSON, or is nested too deeply to walk. */
export function tryParseJson(text: string): unknown {
  try {
    const value = JSON.parse(text);
    return isShallow(value, text.length) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** Drops null fields, for protocols in which null means that a field is not set. */
export function withoutNulls(fields: Fields): Fields {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value != null));
}

/** Follows a `$ref` within a JSON Schema, such as `#/$defs/Color`. Gives undefined if it leads to nothing there. */
export function resolveRef(root: unknown, reference: unknown): unknown {
  if (typeof reference !== "string" || !/^#(\/|$)/.test(reference)) return undefined;
  const keys = reference.split("/").slice(1);
  return keys
    .map((key) => percentDecode(key).replaceAll("~1", "/").replaceAll("~0", "~"))
    .reduce((node, key) => (Object.hasOwn(Object(node), key) ? (node as Fields)[key] : undefined), root);
}
