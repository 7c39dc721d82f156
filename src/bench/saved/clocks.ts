import { grouped } from "../words.ts";
import type { Part } from "./parts.ts";

/** A `Date` header can be a little stale, so clocks that seem this close are taken to agree. */
const SKEW_FLOOR_MS = 100;
/** How far apart shards may start: a share of the run, within these bounds. */
const START_SPREAD = { share: 0.01, leastMs: 250, mostMs: 1000 };

export interface Alignment {
  /** The time of the first shard's zero. */
  originMs: number;
  /** From that to each part's zero. */
  shiftsMs: number[];
  /** Why the shards may not have run as one load. */
  doubt: string | undefined;
}

const seconds = (ms: number) => `${grouped(ms / 1000, 2)} s`;

/** The shard with the most of something, the one with the least, and the difference. */
function extremes(parts: Part[], values: number[]) {
  const [most, least] = [Math.max(...values), Math.min(...values)];
  const shardOf = (value: number) => parts[values.indexOf(value)]?.run.shard?.index;
  return { most: shardOf(most), least: shardOf(least), spreadMs: most - least };
}

/** Puts a run's parts on one time axis: by their own clocks, or by the server's where that shows them to differ. */
export function alignParts(parts: Part[]): Alignment {
  const bounds = parts.flatMap(({ run }) => run.serverClockAheadMs ?? []);
  const isKnown = bounds.length === parts.length;
  const apartMs = Math.max(...bounds.map(({ min }) => min)) - Math.min(...bounds.map(({ max }) => max));
  const isSkewed = isKnown && apartMs > SKEW_FLOOR_MS;
  const behindMs = isSkewed ? bounds.map(({ min, max }) => (min + max) / 2) : parts.map(() => 0);
  // The first shard's clock stays the measure, since the server's metrics were timed by it.
  const originsMs = parts.map(({ run }, at) => run.originMs + (behindMs[at] as number) - (behindMs[0] as number));
  const originMs = Math.min(...originsMs);

  const { share, leastMs, mostMs } = START_SPREAD;
  const allowedMs = Math.min(mostMs, Math.max(leastMs, share * Math.max(...parts.map(({ lengthMs }) => lengthMs))));
  const [clocks, starts] = [extremes(parts, behindMs), extremes(parts, originsMs)];
  const late =
    starts.spreadMs > allowedMs &&
    `Shard ${starts.most} started ${seconds(starts.spreadMs)} after shard ${starts.least}`;
  const thinner = "so the server did not have the whole load throughout";
  let doubt: string | undefined;
  if (isSkewed) {
    doubt =
      `Shard ${clocks.most}'s clock was ${seconds(clocks.spreadMs)} behind shard ${clocks.least}'s, so the shards are ` +
      `merged by the server's clock. ${late ? `${late}, ${thinner}. ` : ""}Synchronise the machines with NTP.`;
  } else if (late) {
    doubt = isKnown
      ? `${late}, though their clocks agree, ${thinner}. Give all one --start-at, late enough for each to be ready.`
      : `${late}, by their own clocks. Either it was late or the clocks are skewed; both make rates read low. ` +
        "Give all one --start-at, and synchronise the machines with NTP.";
  }
  return { originMs, shiftsMs: originsMs.map((ms) => ms - originMs), doubt };
}
