/** A set of code points, as inclusive ranges that are sorted and do not touch. */
export type CharSet = readonly Range[];
type Range = readonly [first: number, last: number];

export const MAX_CODE_POINT = 0x10ffff;

export function union(ranges: readonly Range[]): CharSet {
  const merged: [number, number][] = [];
  for (const [first, last] of ranges.toSorted((a, b) => a[0] - b[0])) {
    const previous = merged.at(-1);
    if (previous && first <= previous[1] + 1) previous[1] = Math.max(previous[1], last);
    else merged.push([first, last]);
  }
  return merged;
}

export function complement(set: CharSet): CharSet {
  const gaps = [...set, [MAX_CODE_POINT + 1]].map(([first], at): Range => [(set[at - 1]?.[1] ?? -1) + 1, first - 1]);
  return gaps.filter(([first, last]) => first <= last);
}

export function subtract(set: CharSet, removed: CharSet): CharSet {
  return complement(union([...complement(set), ...removed]));
}

export function includes(set: CharSet, codePoint: number): boolean {
  return set.some(([first, last]) => first <= codePoint && codePoint <= last);
}

export const toCodePoints = (text: string) => Array.from(text, (char) => char.codePointAt(0) as number);

export function charsIn(text: string): CharSet {
  return union(toCodePoints(text).map((codePoint) => [codePoint, codePoint]));
}

export const ANY_CHAR = complement([]);
export const SURROGATES: CharSet = [[0xd800, 0xdfff]];

/** The last code point of each UTF-8 length but the longest. */
const LENGTH_ENDS = [0x7f, 0x7ff, 0xffff];

/** Splits a range until each byte of its UTF-8 encoding varies independently of the others. */
export function splitByUtf8([first, last]: Range): Range[] {
  const splitAfter = (end: number) => [...splitByUtf8([first, end]), ...splitByUtf8([end + 1, last])];
  const lengthEnd = LENGTH_ENDS.find((end) => first <= end && end < last);
  if (lengthEnd) return splitAfter(lengthEnd);
  for (const low of last < 0x80 ? [] : [0x3f, 0xfff, 0x3ffff]) {
    if ((first | low) === (last | low)) break;
    if ((first & low) !== 0) return splitAfter(first | low);
    if ((last & low) !== low) return splitAfter((last & ~low) - 1);
  }
  return [[first, last]];
}
