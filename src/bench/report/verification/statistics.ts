// Counts and intervals over scored answers. One slip changes how an answer goes on, so the answer is the unit of
// independence, and not the token.
import { median, sum } from "simple-statistics";
import type { ScoredAnswer } from "../../scores.ts";
import { criticalT, normalTail } from "../../student-t.ts";
import { percent } from "../../words.ts";

export interface Share {
  share: number;
  standardError: number;
  interval: [low: number, high: number];
}

/** Normal quantiles: for a 95% interval, and for an alarm that chance raises once in 200. */
export const Z = { interval: 1.96, alarm: 2.58 };
/** The share of close calls that may end in a wrong token. Honest bf16 has almost none, and 4 bits have over 10%. */
export const ALLOWED_WRONG = 0.01;
/** An answer is corrupt if its gaps exceed the tolerance by this many nats in all. */
const CORRUPT_NATS = 6;
/** Tokenizing a text again can make a large gap out of nothing, so no one or two such tokens make an answer corrupt. */
const MOST_NATS_FROM_TEXT = 2.5;

export const countWrong = ({ gaps }: ScoredAnswer, tolerance: number) => gaps.filter((gap) => gap > tolerance).length;

export function sumExcess({ gaps, source, defect }: ScoredAnswer, tolerance: number): number {
  const most = source === "text" ? MOST_NATS_FROM_TEXT : Number.POSITIVE_INFINITY;
  return (defect ? CORRUPT_NATS : 0) + sum(gaps.map((gap) => Math.min(most, Math.max(0, gap - tolerance))));
}

export const isCorrupt = (answer: ScoredAnswer, tolerance: number) => sumExcess(answer, tolerance) >= CORRUPT_NATS;

export const distinct = (answers: ScoredAnswer[]) => [...new Map(answers.map((each) => [each.hash, each])).values()];

/** Wilson's interval, with the sample's size cut by how much more the answers vary than independent tokens would. */
function estimateShare(
  answers: ScoredAnswer[],
  count: (answer: ScoredAnswer) => [hits: number, trials: number],
  z: number,
): Share {
  const clusters = new Map<string, { hits: number; trials: number }>();
  for (const answer of answers) {
    const [hits, trials] = count(answer);
    const known = clusters.get(answer.hash) ?? { hits: 0, trials: 0 };
    if (trials > 0) clusters.set(answer.hash, { hits: known.hits + hits, trials: known.trials + trials });
  }
  const all = [...clusters.values()];
  const total = sum(all.map(({ trials }) => trials));
  const share = sum(all.map(({ hits }) => hits)) / (total || 1);
  if (all.length < 2) return { share, standardError: 0.5, interval: [0, 1] };
  const degrees = all.length - 1;
  const variance =
    (sum(all.map(({ hits, trials }) => (hits - share * trials) ** 2)) * all.length) / degrees / total ** 2;
  // Copies of one answer add no trials.
  const independent = sum(distinct(answers).map((answer) => count(answer)[1]));
  const size = variance > 0 ? Math.min(independent, (share * (1 - share)) / variance) : independent;
  const t = criticalT(normalTail(z), degrees);
  const centre = (share + t ** 2 / (2 * size)) / (1 + t ** 2 / size);
  const reach = (t * Math.sqrt((share * (1 - share)) / size + t ** 2 / (4 * size ** 2))) / (1 + t ** 2 / size);
  return { share, standardError: reach / z, interval: [Math.max(0, centre - reach), Math.min(1, centre + reach)] };
}

/** The share of tokens that are the reference's first choice. */
export function estimateAgreement(answers: ScoredAnswer[]): Share {
  return estimateShare(answers, ({ tokens, gaps }) => [tokens - gaps.length, tokens], Z.interval);
}

/** Wrong tokens as a share of close calls. Text that any model would continue alike, such as a loop, can't dilute it. */
export function estimateWrongShare(answers: ScoredAnswer[], tolerance: number, z: number): Share {
  return estimateShare(answers, (answer) => [countWrong(answer, tolerance), answer.closeCalls], z);
}

export type Condition = "load" | "cache" | "context" | "late";

/** Whether an answer was given under each condition. A context is long if its prompt is over the timed sample's median. */
export function testConditions(answers: ScoredAnswer[]): Record<Condition, (answer: ScoredAnswer) => boolean> {
  const lengths = answers.flatMap(({ stage, promptTokens }) => (stage === "timed" ? promptTokens : []));
  const middle = lengths.length > 0 ? median(lengths) : Number.POSITIVE_INFINITY;
  return {
    load: ({ inFlight }) => inFlight > 1,
    cache: ({ cacheHit }) => cacheHit,
    context: ({ promptTokens }) => promptTokens > middle,
    late: ({ late }) => late,
  };
}

/** The answers that were chosen before any was scored. Only they give unbiased estimates. */
export const listSample = (answers: ScoredAnswer[]) => answers.filter(({ stage }) => stage !== "after");

/** Never rounded up to 100%. */
export const capAgreement = (share: number) => (share < 1 ? Math.min(share, 0.999) : share);
export const formatAgreement = (share: number) => percent(capAgreement(share));

/** The headline is for the run's own load, so it leaves the idle baseline out. */
export const listTimed = (answers: ScoredAnswer[]) => answers.filter(({ stage }) => stage === "timed");
