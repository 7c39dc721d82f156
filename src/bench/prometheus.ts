export interface Series {
  family: string;
  /** As written, with the braces. */
  labels: string;
  value: number;
}

/** A label's value is quoted, and may hold braces. */
const LABELS = String.raw`\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*")*\}`;

/**
 * Makes a reader of these families' series that have a finite value. Pages are mostly histograms, and are read while
 * a run is timed, so only the wanted lines are taken apart.
 */
export function matchSeries(families: string[]): (page: string) => Series[] {
  const line = new RegExp(String.raw`(?:^|\n)[ \t]*(${families.join("|")})(?:[ \t]*(${LABELS})|[ \t])[ \t]*(\S+)`, "g");
  return (page) =>
    [...page.matchAll(line)]
      .map(([, family = "", labels = "", value]) => ({ family, labels, value: Number(value) }))
      .filter(({ value }) => Number.isFinite(value));
}
