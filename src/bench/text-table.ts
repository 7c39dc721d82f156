import { withoutControls } from "./words.ts";

/** Aligns rows of cells. The first `wordColumns` columns and the last hold words, and those between hold numbers. */
export function textTable(rows: string[][], wordColumns = 1): string {
  const widths = (rows[0] ?? []).map((_, column) => Math.max(...rows.map((row) => row[column]?.length ?? 0)));
  const padded = (cell: string, column: number) =>
    column < wordColumns || column === widths.length - 1
      ? cell.padEnd(widths[column] ?? 0)
      : cell.padStart(widths[column] ?? 0);
  return rows.map((row) => withoutControls(row.map(padded).join("  ")).trimEnd()).join("\n");
}
