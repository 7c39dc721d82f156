import { type Fields, isObject } from "../../json.ts";

/** "Context Tokens", `context_tokens` and `ContextTokens` are one name. */
export function plainName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]/g, "");
}

/** An object's fields by their plain names, without those that are null. */
export function fieldsOf(value: unknown): Fields {
  const fields: Fields = Object.create(null);
  if (!isObject(value)) return fields;
  for (const name of Object.keys(value)) fields[plainName(name)] ??= value[name] ?? undefined;
  return fields;
}

export function firstOf(fields: Fields, names: readonly string[]): unknown {
  for (const name of names) if (fields[name] !== undefined) return fields[name];
  return undefined;
}

export function isBlank(value: unknown): boolean {
  return value === undefined || value === null || (typeof value === "string" && value.trim() === "");
}

const DECIMAL = /^\d+(\.\d*)?(e[+-]?\d+)?$/i;
/** A count is whole, so these marks can only group thousands. 4.000 may be 4 or 4,000, and is left unread. */
const GROUPED = /^[1-9]\d{0,2}([,.\s']\d{3})+$/;
const MAX_TOKENS = 2 ** 24;

/** NaN for anything but a number, or its plain spelling. */
export function numberIn(value: unknown): number {
  if (typeof value === "string") return DECIMAL.test(value.trim()) ? Number(value) : Number.NaN;
  return typeof value === "number" ? value : Number.NaN;
}

/** A length in tokens, which may be 0. */
export function lengthIn(cell: unknown): number | undefined {
  const value = typeof cell === "string" ? cell.normalize("NFKC").trim() : cell;
  const isGrouped = typeof value === "string" && GROUPED.test(value);
  if (isGrouped && /^\d+\.000$/.test(value)) return undefined;
  const length = numberIn(isGrouped ? value.replace(/\D/g, "") : value);
  return Number.isInteger(length) && length >= 0 && length <= MAX_TOKENS ? length : undefined;
}
