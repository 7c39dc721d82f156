// From a run's scores to its metrics, its outcome and its finding.
import { median, sum } from "simple-statistics";
import { type ScoredAnswer, type Scores, UNSCORED } from "../../scores.ts";
import { counted, grouped, listed } from "../../words.ts";
import { type Cause, type Diagnosis, findCause } from "./cause.ts";
import {
  type Condition,
  countWrong,
  distinct,
  estimateAgreement,
  estimateWrongShare,
  formatAgreement,
  isCorrupt,
  listSample,
  listTimed,
  testConditions,
  Z,
} from "./statistics.ts";

export interface Agreement {
  /** The share of tokens that are the reference's first choice. */
  share: number;
  /** At 95%. */
  interval: [low: number, high: number];
  answers: number;
  tokens: number;
  /** Tokens that are further behind than the tolerance. */
  wrongTokens: number;
  corruptAnswers: number;
}

export interface Verification extends Scores {
  outcome: "agrees" | "differs" | "inconclusive";
  /** What the evidence fits best, where the answers differ. */
  cause?: Cause | undefined;
  /** The finding's message, unless the answers agree. */
  explanation?: string | undefined;
  /** Over the timed answers. Null if none was scored. */
  agreement: Agreement | null;
  /** How far the other tokens are behind the first choice, in nats. Null if there are none. */
  gapNats: { p50: number; max: number } | null;
  /** Only the splits that have answers on both sides. */
  splits: (Agreement & { name: string })[];
}

/** A pass takes this much evidence, and wrong tokens surely in under this share of close calls. */
const TO_PASS = { answers: 16, closeCalls: 150, wrongShare: 0.05, unscoredShare: 0.1 };
/** Gaps this far over the tolerance, in so many answers, are no rounding, even if each answer has too few to be corrupt. */
const OUTLIERS = { nats: 2, answers: 3, share: 0.02 };

export const DEFECTS = {
  garbled: "the text is not what its token ids spell",
  "cut-short": "the text stops where the reference goes on",
  "ran-on": "the text runs past the end token",
};

const SPLITS: Record<Condition, [without: string, under: string]> = {
  load: ["idle", "loaded"],
  cache: ["cache miss", "cache hit"],
  context: ["short context", "long context"],
  late: ["early", "late"],
};

const WHEN: Partial<Record<Cause, string>> = {
  always: "at any load",
  load: "only under load",
  cache: "only on cache hits",
  context: "only in long contexts",
  late: "only late in the run",
};

const ADVICE: Partial<Record<Cause, string>> = {
  load: "Suspect batching, preemption, or a gateway that mixes streams up.",
  cache: "Suspect the prefix cache, and run again with it turned off.",
  context: "Suspect the server's context length, RoPE scaling, sliding window or KV cache format.",
  late: "Suspect state that builds up, such as reused cache blocks, or a replica that joined.",
};

export function measure(answers: ScoredAnswer[], tolerance: number): Agreement {
  const { share, interval } = estimateAgreement(answers);
  return {
    share,
    interval,
    answers: answers.length,
    tokens: sum(answers.map(({ tokens }) => tokens)),
    wrongTokens: sum(answers.map((answer) => countWrong(answer, tolerance))),
    corruptAnswers: answers.filter((answer) => isCorrupt(answer, tolerance)).length,
  };
}

export function describePrompts(answers: ScoredAnswer[]): string | undefined {
  const sample = listSample(answers).filter(({ promptDiffers }) => promptDiffers !== undefined);
  const other = sample.filter(({ promptDiffers }) => promptDiffers);
  const [first] = other;
  if (!first) return undefined;
  const { promptTokens, serverPromptTokens = 0 } = first;
  const example =
    promptTokens === serverPromptTokens
      ? "other token ids"
      : `${counted(serverPromptTokens, "token")} where the reference has ${grouped(promptTokens)}`;
  return `The server read ${grouped(other.length)} of ${counted(sample.length, "prompt")} differently, one as ${example}.`;
}

/** Counts the wrong answers under a condition and outside it, with those that were sent to find the cause. */
function describeContrast(
  { answers }: Scores,
  { cause, wrongAnswers, isWidespread }: Omit<Diagnosis, "alsoFits">,
): string {
  const condition = cause in SPLITS ? (cause as Condition) : "load";
  const applies = testConditions(answers)[condition];
  const sides = SPLITS[condition].flatMap((name, side) => {
    const count = (some: ScoredAnswer[]) => some.filter((answer) => Number(applies(answer)) === side).length;
    return count(answers) > 0 ? `${name} ${grouped(count(wrongAnswers))} of ${grouped(count(answers))}` : [];
  });
  const after = answers.length - listSample(answers).length;
  const note = after > 0 ? `, counting the ${grouped(after)} sent after the load` : "";
  return `${isWidespread ? "Answers with a wrong token" : "Corrupt answers"}: ${sides.reverse().join(", ")}${note}.`;
}

/** Corrupt answers that a template or widespread noise would otherwise hide, and the faults that no gap shows. */
function describeCorruption(scores: Scores, { cause, isWidespread }: Diagnosis): string {
  const corrupt = scores.answers.filter((answer) => isCorrupt(answer, scores.tolerance));
  const isHidden = corrupt.length > 0 && (isWidespread || cause === "prompt");
  const defects = Object.entries(DEFECTS).flatMap(([name, words]) => {
    const { length } = corrupt.filter(({ defect }) => defect === name);
    return length > 0 ? `In ${counted(length, "answer")}, ${words}.` : [];
  });
  const contrast = isHidden ? [describeContrast(scores, { cause, wrongAnswers: corrupt, isWidespread: false })] : [];
  return [...contrast, ...defects].join(" ");
}

function explainDifference(scores: Scores, found: Diagnosis, { share, answers }: Agreement): string {
  const { cause, alsoFits, wrongAnswers, isWidespread } = found;
  const agreement =
    share < 1 || wrongAnswers.length === 0
      ? `${formatAgreement(share)} of tokens are the reference's first choice.`
      : "";
  const prompts = describePrompts(scores.answers);
  const corruption = describeCorruption(scores, found);
  if (cause === "unrelated") {
    const headline =
      `The answers are nothing like those of ${scores.reference}. That fits a mock server, random weights, an unrelated ` +
      "model or template, or a server that samples at temperature 0.";
    const loops = share > 0.5 && "Tokens agree where the text repeats itself, which any model would continue.";
    return [headline, loops, describeContrast(scores, found), prompts].filter(Boolean).join(" ");
  }
  if (cause === "prompt") {
    const effect = wrongAnswers.length > 0 ? agreement : `The answers show no harm so far: ${agreement}`;
    return `The server's tokenizer or chat template is not the reference's. ${prompts} ${effect} ${corruption}`.trim();
  }
  const isSystematic = isWidespread || listTimed(wrongAnswers).filter(({ defect }) => !defect).length > answers / 2;
  const headline =
    cause === "always" && isSystematic
      ? "The answers differ from the start, which fits other weights, quantization or another chat template."
      : `Answers go wrong ${WHEN[cause]}${alsoFits.length > 0 ? ", by the best fit" : ""}.`;
  const doubt =
    alsoFits.length > 0 &&
    `That is too few to rule out a fault ${listed(alsoFits.map((other) => WHEN[other] as string))}: raise --verify-answers.`;
  const advice = ADVICE[cause] ?? (isSystematic ? "If that is intended, raise --verify-tolerance." : undefined);
  return [headline, agreement, describeContrast(scores, found), corruption, doubt, prompts, advice]
    .filter(Boolean)
    .join(" ");
}

/** Why a sample that shows no difference is still no pass, if so. */
function explainShortfall({ answers, tolerance, problem, leftOut }: Scores): string | undefined {
  const sample = listSample(answers);
  const timed = listTimed(answers);
  const different = distinct(timed);
  const closeCalls = sum(different.map((answer) => answer.closeCalls));
  if (problem) return problem;
  if (different.length < TO_PASS.answers) {
    const reasons = Object.keys(leftOut);
    const fix =
      timed.length >= TO_PASS.answers
        ? "Use a dataset of different prompts."
        : reasons.length > 0
          ? `Requests ${listed(reasons)} were left out.`
          : "Raise -n or --verify-answers.";
    return `The run gave ${counted(different.length, "different answer")} to score, and a pass takes ${TO_PASS.answers}. ${fix}`;
  }
  const unscored = sum(Object.values(UNSCORED).map((reason) => leftOut[reason] ?? 0));
  if (unscored > TO_PASS.unscoredShare * (timed.length + unscored))
    return `${counted(unscored, "answer")} had no text to score or were refused by the reference, which a fault could cause.`;
  const outliers = distinct(sample).filter(({ gaps }) => gaps.some((gap) => gap > tolerance + OUTLIERS.nats));
  // Tokenizing a text again makes some outliers of its own.
  const weight = sum(outliers.map(({ source }) => (source === "text" ? 0.5 : 1)));
  if (weight >= Math.max(OUTLIERS.answers, OUTLIERS.share * sample.length))
    return `${counted(outliers.length, "answer")} had a token that is further off than rounding explains. See them with --html.`;
  if (closeCalls < TO_PASS.closeCalls) {
    return (
      `The reference had a close call at only ${counted(closeCalls, "token")}, and a pass takes ${TO_PASS.closeCalls}. ` +
      "Use longer answers or real prompts, or raise --verify-answers."
    );
  }
  if (estimateWrongShare(sample, tolerance, Z.interval).interval[1] <= TO_PASS.wrongShare) return undefined;
  return "Wrong tokens are too many for a pass, and too few to rule out chance. Raise --verify-answers.";
}

const PENALTY =
  "Nearly every wrong token avoids a repetition, which fits a repetition penalty that a request can't turn off. Turn " +
  "it off on the server.";

function judge(scores: Scores, agreement: Agreement): Pick<Verification, "outcome" | "cause" | "explanation"> {
  const found = findCause(scores);
  if (found && found.cause !== "penalty")
    return {
      outcome: "differs",
      cause: found.cause,
      explanation: [
        explainDifference(scores, found, agreement.tokens > 0 ? agreement : measure(scores.answers, scores.tolerance)),
        scores.problem,
      ]
        .filter(Boolean)
        .join(" "),
    };
  const shortfall = found ? PENALTY : explainShortfall(scores);
  if (shortfall === undefined) return { outcome: "agrees" };
  return { outcome: "inconclusive", explanation: `Not enough to tell whether the answers are right. ${shortfall}` };
}

export function summarizeScores(scores: Scores): Verification {
  const { answers, ...facts } = scores;
  const { tolerance } = facts;
  const sample = listSample(answers);
  const timed = listTimed(answers);
  const agreement = measure(timed, tolerance);
  const gaps = timed.flatMap((answer) => answer.gaps);
  const splits = Object.entries(testConditions(answers)).flatMap(([condition, applies]) => {
    const sides = [sample.filter((answer) => !applies(answer)), sample.filter(applies)];
    if (sides.some(({ length }) => length === 0)) return [];
    return sides.map((side, at) => ({
      name: SPLITS[condition as Condition][at] as string,
      ...measure(side, tolerance),
    }));
  });
  return {
    ...judge(scores, agreement),
    ...facts,
    agreement: timed.length > 0 ? agreement : null,
    gapNats: gaps.length > 0 ? { p50: median(gaps), max: gaps.reduce((a, b) => Math.max(a, b)) } : null,
    splits,
    answers,
  };
}
