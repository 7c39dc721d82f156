// Text as Python writes it: `str`, `repr`, `json.dumps` and `strftime`.
import { compare, listItems, typeName, unsupported, type Value } from "./values.ts";

const ESCAPES: Record<string, string> = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };
const HTML_ESCAPES: Record<string, string> = { "&": "&amp;", "<": "&lt;", ">": "&gt;", "'": "&#39;", '"': "&#34;" };

const hex = (code: number, digits: number) => code.toString(16).padStart(digits, "0");

function formatFloat(number: number): string {
  const size = Math.abs(number);
  if (size !== 0 && (size < 1e-4 || size >= 1e16)) return number.toExponential().replace(/(?<=e[+-])\d$/, "0$&");
  return Number.isInteger(number) ? number.toFixed(1) : String(number);
}

function quote(text: string): string {
  const mark = text.includes("'") && !text.includes('"') ? '"' : "'";
  const body = text.replace(/(?! )[\p{C}\p{Z}\\]/gu, (character) => {
    const code = character.codePointAt(0) as number;
    if (code > 0xffff) return `\\U${hex(code, 8)}`;
    return ESCAPES[character] ?? (code > 0xff ? `\\u${hex(code, 4)}` : `\\x${hex(code, 2)}`);
  });
  return mark + body.replaceAll(mark, `\\${mark}`) + mark;
}

/** Python's `repr`. */
function represent(value: Value): string {
  switch (value.type) {
    case "StringValue":
      return value.isMarkup ? `Markup(${quote(value.value)})` : quote(value.value);
    case "IntegerValue":
      return Math.abs(value.value) < 1e21 ? String(value.value) : formatFloat(value.value);
    case "FloatValue":
      return formatFloat(value.value);
    case "BooleanValue":
      return value.value ? "True" : "False";
    case "NullValue":
      return "None";
    case "UndefinedValue":
      return "Undefined";
    case "ArrayValue":
      return `[${value.value.map(represent).join(", ")}]`;
    case "TupleValue":
      return `(${value.value.map(represent).join(", ")}${value.value.length === 1 ? "," : ""})`;
    case "ObjectValue":
      return `{${listItems(value.value)
        .map(({ value: pair }) => (pair as Value[]).map(represent).join(": "))
        .join(", ")}}`;
    default:
      throw unsupported(`printing a ${typeName(value)}`);
  }
}

/** Python's `str`. */
export function toText(value: Value): string {
  if (value.type === "StringValue") return value.value;
  return value.type === "UndefinedValue" ? "" : represent(value);
}

/** Python's `format % args`, for `%s`, and for `%d` with an integer. */
export function interpolate(format: string, args: readonly (Value | undefined)[]): string {
  const rest = [...args];
  const text = format.replace(/%.?/gs, (directive) => {
    if (directive === "%%") return "%";
    const value = rest.shift();
    if (!value) throw new Error("too few arguments for a format");
    if (directive === "%s" || (directive === "%d" && value.type === "IntegerValue")) return toText(value);
    throw unsupported(`the format ${directive} with a ${typeName(value)}`);
  });
  if (rest.length > 0) throw new Error("too many arguments for a format");
  return text;
}

export const isMarkup = (value: Value) => value.type === "StringValue" && value.isMarkup === true;

export const escapeHtml = (value: Value) =>
  isMarkup(value) ? toText(value) : toText(value).replace(/[&<>'"]/g, (character) => HTML_ESCAPES[character] as string);

export interface JsonOptions {
  ensureAscii: boolean;
  indent: string | undefined;
  separators: [item: string, key: string];
  sortKeys: boolean;
}

/** Python's `json.dumps`. `margin` starts each line at the value's own depth. */
export function toJson(value: Value, options: JsonOptions, margin = "\n"): string {
  const { ensureAscii, indent, separators, sortKeys } = options;
  const inner = margin + (indent ?? "");
  function enclose(open: string, parts: string[], close: string): string {
    if (indent === undefined || parts.length === 0) return open + parts.join(separators[0]) + close;
    return open + inner + parts.join(separators[0] + inner) + margin + close;
  }
  function quoteJson(text: string): string {
    const quoted = JSON.stringify(text);
    return ensureAscii ? quoted.replace(/[^ -~]/g, (unit) => `\\u${hex(unit.charCodeAt(0), 4)}`) : quoted;
  }
  switch (value.type) {
    case "StringValue":
      return quoteJson(value.value);
    case "IntegerValue":
    case "FloatValue":
    case "BooleanValue":
      return represent(value).toLowerCase();
    case "NullValue":
      return "null";
    case "ArrayValue":
    case "TupleValue":
      return enclose(
        "[",
        value.value.map((item) => toJson(item, options, inner)),
        "]",
      );
    case "ObjectValue": {
      const items = listItems(value.value).map((item) => item.value as [Value, Value]);
      if (sortKeys) items.sort(([a], [b]) => compare(a, b));
      const parts = items.map(([key, item]) => quoteJson(toText(key)) + separators[1] + toJson(item, options, inner));
      return enclose("{", parts, "}");
    }
    default:
      throw new Error(`${typeName(value)} cannot be written as JSON`);
  }
}

const pad = (number: number) => String(number).padStart(2, "0");
/** Python names months and days in English unless a program sets a locale. */
const spell = (options: Intl.DateTimeFormatOptions) => (date: Date) => date.toLocaleString("en-US", options);

const DATE_FIELDS: Record<string, (date: Date) => string> = {
  "%Y": (date) => String(date.getFullYear()),
  "%y": (date) => pad(date.getFullYear() % 100),
  "%m": (date) => pad(date.getMonth() + 1),
  "%d": (date) => pad(date.getDate()),
  "%-d": (date) => String(date.getDate()),
  "%H": (date) => pad(date.getHours()),
  "%M": (date) => pad(date.getMinutes()),
  "%S": (date) => pad(date.getSeconds()),
  "%b": spell({ month: "short" }),
  "%B": spell({ month: "long" }),
  "%a": spell({ weekday: "short" }),
  "%A": spell({ weekday: "long" }),
  "%%": () => "%",
};

export function formatDate(date: Date, format: string): string {
  return format.replace(/%-?./g, (directive) => {
    const field = DATE_FIELDS[directive];
    if (!field) throw unsupported(`the date format ${directive}`);
    return field(date);
  });
}
