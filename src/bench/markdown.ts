// GitHub's Markdown. Each function takes plain text, and keeps it plain.
import { type Row, withoutControls } from "./words.ts";

/** Labels, paths and a server's words must not turn into links, markup or mentions in a pull request. */
export function markdownText(text: string): string {
  return withoutControls(text)
    .replace(/\s+/g, " ")
    .trim()
    .replace(/[\\`*_[\]<>|~&$]|:(?=\/\/)|(?<=www)\.|^[-+](?=[-\s])|(?<=^\d+)[.)](?=\s)/gi, "\\$&")
    .replace(/[@#]|:(?=[a-z+-][\w\\+-]*:)/g, "$&&#8203;");
}

export function markdownList(items: string[]): string {
  return items.map((item) => `- ${markdownText(item)}`).join("\n");
}

export function markdownRows(rows: Row[]): string {
  return markdownList(rows.map((row) => row.join(": ")));
}

/** The first `wordColumns` columns hold words, and the last may. The rest hold numbers. */
export function markdownTable([header = [], ...rows]: string[][], wordColumns = 1): string {
  const endsInWords = rows.some((row) => /\p{L}/u.test(row.at(-1) ?? ""));
  const rule = header.map((_, at) => (at < wordColumns || (endsInWords && at === header.length - 1) ? "---" : "--:"));
  const escaped = (cells: string[]) => cells.map(markdownText);
  return [escaped(header), rule, ...rows.map(escaped)].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

/** Joins blocks that are Markdown already, and leaves out those that are empty. */
export function markdownDocument(blocks: (string | false | undefined)[]): string {
  return `${blocks.filter(Boolean).join("\n\n")}\n`;
}
