// Whether the answers differ from the reference's, and what the evidence fits.
import { median, sum } from "simple-statistics";
import type { ScoredAnswer, Scores } from "../../scores.ts";
import {
  ALLOWED_WRONG,
  type Condition,
  countWrong,
  estimateAgreement,
  estimateWrongShare,
  isCorrupt,
  listSample,
  testConditions,
  Z,
} from "./statistics.ts";

/**
 * `unrelated`: the answers are not this model's at all. `prompt`: the server's tokenizer or template differs.
 * `penalty`: the server avoids repetitions, which says nothing of its model. `always`: no condition makes a difference.
 */
export type Cause = "unrelated" | "prompt" | "penalty" | "always" | Condition;

export interface Diagnosis {
  cause: Cause;
  /** The causes that the evidence fits less well, but does not rule out. */
  alsoFits: Cause[];
  /** Many answers are a little off, as under quantization. Otherwise some are corrupt, and the rest are right. */
  isWidespread: boolean;
  wrongAnswers: ScoredAnswer[];
}

/** Even another model of the same family agrees on about 70% of tokens, and the others are about 1 nat behind. */
const UNRELATED = { agreement: 0.4, gapNats: 4 };
/** Under quantization, about half of the wrong tokens happen to avoid a repetition. A penalty touches many answers. */
const PENALTY_SHARE = { tokens: 0.9, answers: 0.25 };
/** Tokenizers of one vocabulary disagree on an odd text now and then. */
const OTHER_PROMPTS = { least: 3, share: 0.1 };
/** A cause is ruled out once another makes the evidence this much likelier. */
const LOG_ODDS = Math.log(20);
/** The chance that a sound server's answer has a wrong token, or is corrupt. */
const BY_CHANCE = { widespread: 0.03, corrupt: 0.001 };
/** These halve the sample, so one or two wrong answers often fall on their side by luck. */
const HANDICAPPED: Cause[] = ["context", "late"];

/** The binomial log-likelihood of `wrong` answers among `all`. By default the rate is the one that fits best. */
function logLikelihood(wrong: number, all: number, rate = wrong / all): number {
  return (wrong > 0 ? wrong * Math.log(rate) : 0) + (all > wrong ? (all - wrong) * Math.log(1 - rate) : 0);
}

/** Each cause says that answers go wrong at some rate under its condition, and only by chance elsewhere. */
function rankCauses(answers: ScoredAnswer[], wrongAnswers: ScoredAnswer[], byChance: number): [Cause, ...Cause[]] {
  const fits = Object.entries(testConditions(answers)).flatMap(([name, applies]) => {
    const [wrong, all] = [wrongAnswers.filter(applies).length, answers.filter(applies).length];
    if (wrong === 0 || all === answers.length) return [];
    const elsewhere = logLikelihood(wrongAnswers.length - wrong, answers.length - all, byChance);
    const cause = name as Cause;
    return { cause, fit: logLikelihood(wrong, all) + elsewhere - (HANDICAPPED.includes(cause) ? LOG_ODDS : 0) };
  });
  const always = { cause: "always" as Cause, fit: logLikelihood(wrongAnswers.length, answers.length) };
  const [best = always, ...others] = [always, ...fits].sort((a, b) => b.fit - a.fit);
  const rivals = others.filter(({ cause, fit }) => best.fit - fit < LOG_ODDS && !HANDICAPPED.includes(cause));
  return [best.cause, ...rivals.map(({ cause }) => cause)];
}

/** Whether wrong tokens are surely too many: in all the answers, or in those under any one condition. */
function hasTooManyWrong(answers: ScoredAnswer[], tolerance: number): boolean {
  const groups = [answers, ...Object.values(testConditions(answers)).map((applies) => answers.filter(applies))];
  return groups.some((group) => estimateWrongShare(group, tolerance, Z.alarm).interval[0] > ALLOWED_WRONG);
}

/** Any model continues a loop, so text that repeats itself agrees well, apart from a few very large gaps. */
function isUnrelated(answers: ScoredAnswer[], tolerance: number): boolean {
  if (answers.some(({ defect, promptDiffers }) => defect && !promptDiffers)) return false;
  if (estimateAgreement(answers).share < UNRELATED.agreement) return true;
  const areCorrupt = answers.every((answer) => isCorrupt(answer, tolerance));
  const gaps = answers.flatMap((answer) => answer.gaps);
  return areCorrupt && gaps.length > 0 && median(gaps) > UNRELATED.gapNats;
}

function hasOtherPrompts(answers: ScoredAnswer[], wrongAnswers: ScoredAnswer[], tolerance: number): boolean {
  const counted = listSample(answers).filter(({ promptDiffers }) => promptDiffers !== undefined);
  const other = counted.filter(({ promptDiffers }) => promptDiffers);
  // A reply that was swapped brings the other request's count, so a corrupt answer's says little.
  const intact = other.filter((answer) => !isCorrupt(answer, tolerance)).length;
  if (
    other.length > counted.length / 2 ||
    intact >= Math.max(OTHER_PROMPTS.least, OTHER_PROMPTS.share * counted.length)
  )
    return true;
  // A template may differ only for some prompts, such as those with a history. They differ each time that they are sent.
  const resent = answers.filter(({ stage, index }) => stage === "after" && index >= 0);
  return resent.length > 2 && [...resent, ...wrongAnswers].every(({ promptDiffers }) => promptDiffers);
}

function fitsPenalty(answers: ScoredAnswer[], tolerance: number): boolean {
  const wrong = sum(answers.map((answer) => countWrong(answer, tolerance)));
  const avoided = sum(answers.map(({ avoidedRepeats = 0 }) => avoidedRepeats));
  const affected = answers.filter((answer) => countWrong(answer, tolerance) > 0).length;
  return (
    !answers.some(({ defect }) => defect) &&
    avoided >= PENALTY_SHARE.tokens * wrong &&
    affected >= PENALTY_SHARE.answers * answers.length
  );
}

/** Undefined if nothing shows a difference, which a small sample may not. */
export function findCause({ answers, tolerance }: Scores): Diagnosis | undefined {
  const sample = listSample(answers);
  const intact = sample.filter((answer) => !isCorrupt(answer, tolerance));
  const isWidespread = hasTooManyWrong(intact, tolerance);
  const differs = isWidespread || intact.length < sample.length;
  const isWrong = (answer: ScoredAnswer) =>
    isCorrupt(answer, tolerance) || (isWidespread && countWrong(answer, tolerance) > 0);
  const wrongAnswers = differs ? answers.filter(isWrong) : [];
  const diagnose = (cause: Cause, ...alsoFits: Cause[]) => ({ cause, alsoFits, isWidespread, wrongAnswers });

  const idle = sample.filter(({ inFlight }) => inFlight === 1);
  if (differs && [sample, idle].every((group) => isUnrelated(group, tolerance))) return diagnose("unrelated");
  if (hasOtherPrompts(answers, wrongAnswers, tolerance)) return diagnose("prompt");
  if (!differs) return undefined;
  if (fitsPenalty(sample, tolerance)) return diagnose("penalty");
  return diagnose(...rankCauses(answers, wrongAnswers, BY_CHANCE[isWidespread ? "widespread" : "corrupt"]));
}
