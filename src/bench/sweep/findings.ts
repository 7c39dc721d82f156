import type { Row } from "../words.ts";
import { loadName } from "./conclude.ts";
import type { Sweep } from "./types.ts";

/** Each finding once, by its code, in the words of the highest load that had it. */
export function findingRows({ axis, points }: Sweep): Row[] {
  const all = points.flatMap(({ load, result }) => result.findings.map((finding) => ({ ...finding, load })));
  const highest = new Map(all.map((finding) => [finding.code, finding]));
  return [...highest.values()].map(({ code, message, load }) => {
    const lower = all.filter((other) => other.code === code && other.load < load).map((other) => other.load);
    return [code, `At ${loadName(axis, load)}${lower.length > 0 ? ` (also at ${lower.join(", ")})` : ""}: ${message}`];
  });
}
