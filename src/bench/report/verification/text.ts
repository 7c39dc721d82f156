// The rows and the table for a `Verification`, which the terminal, the Markdown and the page share.
import { sum } from "simple-statistics";
import { counted, grouped, percent, type Row } from "../../words.ts";
import { capAgreement, formatAgreement, listSample, listTimed } from "./statistics.ts";
import { type Agreement, describePrompts, measure, type Verification } from "./verification.ts";

export const OUTCOME_WORDS = { agrees: "agrees", differs: "differs", inconclusive: "not enough to tell" };

export const describeInterval = ({ interval }: Pick<Agreement, "interval">) => interval.map(percent).join(" to ");

/** For a column beside a run's speed, in percent. */
export function readAgreement({ verification }: { verification?: Verification | undefined }): number | undefined {
  return verification?.agreement ? 100 * capAgreement(verification.agreement.share) : undefined;
}

function describeGreedy({ answers, greedyRequests, leftOut, problem }: Verification): string {
  const timed = listTimed(answers);
  const fromText = timed.filter(({ source }) => source === "text").length;
  const rest = greedyRequests - timed.length;
  const why = problem ? "not" : Object.keys(leftOut).length > 0 ? "spare or left out" : "spare";
  return [
    `${counted(greedyRequests, "timed request")} ("greedy" in the records): ${grouped(timed.length)} scored`,
    fromText > 0 && ` (${grouped(fromText)} tokenized from their text)`,
    rest > 0 && `, ${grouped(rest)} ${why}`,
  ]
    .filter(Boolean)
    .join("");
}

function describeSample({ answers }: Verification): string {
  const [sample, timed] = [listSample(answers).length, listTimed(answers).length];
  const after = answers.length - sample;
  return (
    `${counted(sample, "answer")}: ${grouped(timed)} timed, ${grouped(sample - timed)} sent idle before the load` +
    (after > 0 ? `; ${grouped(after)} more after it, only to find the cause` : "")
  );
}

export function verificationRows(verification: Verification | undefined): Row[] {
  if (!verification) return [];
  const { outcome, reference, agreement, gapNats, tolerance, leftOut } = verification;
  const omitted = Object.entries(leftOut).map(([reason, count]) => `${counted(count, "request")} ${reason}`);
  const unscored = sum(listTimed(verification.answers).map(({ unscoredTokens = 0 }) => unscoredTokens));
  if (unscored > 0) omitted.push(`${counted(unscored, "token")} at the ends of long timed answers (--verify-tokens)`);
  const rows: [string, string | null][] = [
    ["Reference", `${reference}: ${OUTCOME_WORDS[outcome]}`],
    [
      "Agreement",
      agreement &&
        `${formatAgreement(agreement.share)} of ${counted(agreement.tokens, "token")} in ${counted(agreement.answers, "timed answer")} are its first choice (95% interval ${describeInterval(agreement)})`,
    ],
    [
      "Other tokens",
      agreement &&
        gapNats &&
        `${grouped(gapNats.p50, 2)} nats behind at the median, ${grouped(gapNats.max, 2)} at most; ${grouped(agreement.wrongTokens)} wrong (over ${tolerance})`,
    ],
    ["Prompts", describePrompts(verification.answers) ?? null],
    ["Made greedy", describeGreedy(verification)],
    ["Sample", describeSample(verification)],
    ["Left out", omitted.join("; ") || null],
  ];
  return rows.filter((row): row is Row => row[1] !== null);
}

/** One table with a header, or none. Each pair of splits adds up to its first row. */
export function splitTables(verification: Verification | undefined): string[][][] {
  if (!verification?.splits.length) return [];
  const { answers, tolerance, splits } = verification;
  const whole = { name: "whole sample", ...measure(listSample(answers), tolerance) };
  const rows = [whole, ...splits].map(({ name, share, interval, ...counts }) => [
    name,
    ...[counts.answers, counts.tokens].map((count) => grouped(count)),
    ...[capAgreement(share), ...interval].map((each) => grouped(100 * each, 1)),
    ...[counts.wrongTokens, counts.corruptAnswers].map((count) => grouped(count)),
  ]);
  const header = ["Agreement", "answers", "tokens", "agree %", "low", "high", "wrong", "corrupt"];
  return [[header, ...rows]];
}
