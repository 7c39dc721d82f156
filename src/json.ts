export type Fields = Record<string, unknown>;

export function isObject(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** `JSON.parse` takes any depth, but code that walks a value, `JSON.stringify` too, runs out of stack. */
const MAX_DEPTH = 500;

function isWithinDepth(levels: number, value: unknown): boolean {
  if (typeof value !== "object" || value === null) return true;
  return levels > 0 && Object.values(value).every((inner) => isWithinDepth(levels - 1, inner));
}

/** Undefined unless `text` is JSON, of a depth that is safe to walk. */
export function tryParseJson(text: string): unknown {
  try {
    const value = JSON.parse(text);
    return text.length <= 2 * MAX_DEPTH || isWithinDepth(MAX_DEPTH, value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** For the protocols that have no null, where it means that a field is left out. */
export function withoutNulls(fields: Fields): Fields {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value != null));
}

export { tryParseJson as parsedJson };
