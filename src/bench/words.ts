export type Row = [label: string, value: string];

export function grouped(value: number, decimals = 0): string {
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function groupedOrDash(value: number | null | undefined, decimals = 1): string {
  return typeof value === "number" ? grouped(value, decimals) : "-";
}

/** Three digits or more. */
export function amount(value: number | null | undefined): string {
  if (value === null || value === undefined) return "-";
  const decimals = value === 0 ? 0 : 2 - Math.floor(Math.log10(Math.abs(value)));
  return grouped(value, Math.max(0, Math.min(3, decimals)));
}

/** "1 request", "2,027 requests". */
export function counted(count: number, noun: string): string {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function percent(share: number): string {
  return `${grouped(100 * share, 1)}%`;
}

export function megabytes(bytes: number): string {
  return `${grouped(bytes / 1e6, 1)} MB`;
}

export function listed(items: string[]): string {
  return new Intl.ListFormat("en-GB").format(items);
}

/** "a, b", or "a, b, c and 4 more" if there are over `most`. */
export function listSome(items: string[], most: number, separator = ", "): string {
  const more = items.length > most ? `${separator.replace(",", "")}and ${grouped(items.length - most)} more` : "";
  return items.slice(0, most).join(separator) + more;
}

/** Rounds to four significant digits, or to the unit where that is more. */
export function formatAmount(value: number, unit: string): string {
  const digits = value >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return `${value.toLocaleString("en-US", digits)} ${unit}`;
}

/** Replaces whatever a terminal would obey: control characters, and those that reorder text. */
export function withoutControls(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, " ");
}

/** Makes a server's text safe to print: one line, cut to length, with no control characters. */
export function printable(words: string, mostCharacters: number): string {
  const line = withoutControls(words).replace(/\s+/g, " ").trim();
  return line.length > mostCharacters ? `${line.slice(0, mostCharacters)}...` : line;
}
