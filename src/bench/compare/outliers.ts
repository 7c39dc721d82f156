// A run that a neighbour on the machine disturbed says nothing of the code, and one is enough to blur a comparison.
import { median } from "simple-statistics";

/** An outlier is this many typical distances from the middle of its set: about four standard deviations. */
const DISTANCES = 6;
/** And at least this far, in logarithms: among a few runs, the typical distance is often small by chance. */
const LEAST_DISTANCE = 0.12;
/** At most one run in so many is set aside. */
const RUNS_PER_OUTLIER = 5;

/** For each set of logarithms, the places of its outliers. The sets share their measure of what is typical. */
export function outliersIn(sets: number[][]): number[][] {
  const offsets = sets.map((values) => values.map((value) => value - median(values)));
  // The middle run of a set is no distance from itself, which says nothing of the noise.
  const distances = offsets.flatMap((set) =>
    set
      .map(Math.abs)
      .toSorted((a, b) => a - b)
      .slice(1),
  );
  const reach = Math.max(LEAST_DISTANCE, distances.length > 0 ? DISTANCES * median(distances) : 0);
  const outliers = offsets.map((set) =>
    set
      .map((offset, place) => ({ offset, place }))
      .filter(({ offset }) => Math.abs(offset) > reach)
      .sort((a, b) => Math.abs(b.offset) - Math.abs(a.offset))
      .slice(0, Math.floor(set.length / RUNS_PER_OUTLIER)),
  );
  // Disturbances strike both sides alike. Where outliers lean one way by two standard deviations, they are the code's.
  const leanings = outliers.flatMap((set, side) => set.map(({ offset }) => Math.sign(offset) * (side === 0 ? -1 : 1)));
  const leansOneWay = Math.abs(leanings.reduce((a, b) => a + b, 0)) >= 2 * Math.sqrt(leanings.length);
  return outliers.map((set) => (leansOneWay ? [] : set.map(({ place }) => place).sort((a, b) => a - b)));
}
