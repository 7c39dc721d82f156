// Decides whether runs are comparable. The workload must be the same; the server, the engine and the machine may
// differ.

import { InputError } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import { describeLoadPattern } from "../load-words.ts";
import type { LoadPattern } from "../record.ts";
import { type Finding, findingText, makesSuspect } from "../report/findings/findings.ts";
import { percent } from "../words.ts";
import type { Run } from "./runs.ts";

/** The settings that say how each answer is to be generated. */
export const SAMPLING_SETTINGS = [
  "ignoreEos",
  "stop",
  "stopTokenIds",
  "temperature",
  "topK",
  "topP",
  "extraBody",
  "responseFormat",
];
/** The settings that define the load. Runs that differ in any of them cannot be compared. */
const LOAD_SETTINGS = [
  "command",
  "numPrompts",
  "concurrency",
  "load",
  "durationS",
  "sliced",
  "thinkTimeS",
  "maxThinkTimeS",
  "cancelRate",
  "shard",
  "warmup",
  "cacheBust",
  "stream",
  "streamOutput",
  "keepAlive",
  ...SAMPLING_SETTINGS,
];
/**
 * These settings matter only through the prompts that they select. They are used to explain a different fingerprint.
 */
const PROMPT_SETTINGS = [
  "dataset",
  "seed",
  "maxTokens",
  "tokenizer",
  "maxPromptLen",
  "maxTotalLen",
  "shuffle",
  "promptHash",
  "column",
  "turns",
  "inputsPerRequest",
  "speed",
];
const TARGET_SETTINGS = [
  "model",
  "revision",
  "dummyWeights",
  "protocol",
  "software",
  "proxy",
  "numTokensPerIter",
  "maxPrefillIters",
];
/** Engine facts that are not compared: they depend on free memory, or repeat a setting. */
const UNTOLD = ["blockCount", "memoryBytes", "model"];

/** Equal values are spelt alike, whatever the order of their keys. */
function spell(key: string, value: unknown): string {
  if (value === undefined || value === null) return "not set";
  if (key === "load") return describeLoadPattern(value as LoadPattern);
  if (typeof value !== "object") return String(value);
  const inOrder = (_: string, each: unknown) =>
    isObject(each) ? Object.fromEntries(Object.entries(each).sort(([a], [b]) => (a < b ? -1 : 1))) : each;
  return JSON.stringify(value, inOrder);
}

function differences(keys: string[], one: Fields, other: Fields): string[] {
  return keys.flatMap((key) => {
    const [a, b] = [one, other].map((facts) => spell(key, facts[key]));
    return a === b ? [] : `${key} is ${a} against ${b}`;
  });
}

function workloadDifferences({ settings: one }: Run, { settings: other }: Run): string[] {
  if (one.command !== other.command) return differences(["command"], one, other);
  // At a rate the seed also sets the arrivals.
  const isAtRate = (one.load as LoadPattern | undefined)?.kind === "rate";
  const found = differences([...LOAD_SETTINGS, ...(isAtRate ? ["seed"] : [])], one, other);
  if (one.workload === other.workload) return found;
  const causes = differences(PROMPT_SETTINGS, one, other);
  const isUnexplained = causes.length === 0 && one.numPrompts === other.numPrompts;
  if (isUnexplained) {
    causes.push(
      `the prompts or their lengths differ, though both name ${spell("", one.dataset)}: the file's content, the ` +
        "model's tokenizer, the server's context length or a flag has changed",
    );
  }
  return [...new Set([...causes, ...found])];
}

function checkVerdict({ source, verdict, interrupted, findings }: Run, strict: boolean): void {
  if (interrupted) throw new InputError(`Can't judge ${source}: the run was interrupted. Run it again.`);
  if (verdict === "valid" || (verdict === "suspect" && !strict)) return;
  const causes = findings.map((finding) => `\n${findingText(finding)}`);
  throw new InputError(
    `Can't judge ${source}: the run is ${verdict}. Mend the cause, and run it again.${causes.join("")}`,
  );
}

/** A copy would pass for a run with no noise at all. */
function refuseCopies(runs: Run[]): void {
  const seen = new Map<string, Run>();
  for (const run of runs) {
    const key = JSON.stringify([run.run, run.outputTokensPerS, run.ttftMs, run.tpotMs, run.e2eMs]);
    const first = seen.get(key);
    if (first) {
      const which =
        first.source === run.source ? `${run.source} is given twice` : `${run.source} is a copy of ${first.source}`;
      throw new InputError(`${which}. Give each run once; to see the noise, run the same code again.`);
    }
    seen.set(key, run);
  }
}

export function checkComparable(runs: Run[], strict: boolean): void {
  for (const run of runs) checkVerdict(run, strict);
  refuseCopies(runs);
  const [first] = runs as [Run];
  for (const run of runs) {
    const found = workloadDifferences(first, run);
    if (found.length === 0) continue;
    throw new InputError(
      `Can't compare ${first.source} with ${run.source}, since their workloads differ: ${found.join("; ")}. ` +
        "Run both with the same flags.",
    );
  }
}

/** A fact that only one run has came with a later version, and is no difference. */
function conditions(one: Run, other: Run): [topic: string, differences: string[]][] {
  const shared = (a: Fields = {}, b: Fields = {}) =>
    differences(
      Object.keys(a).filter((key) => key in b && !UNTOLD.includes(key)),
      a,
      b,
    );
  const haveVersions = one.settings.version && other.settings.version;
  const settings = differences(
    [...TARGET_SETTINGS, ...(haveVersions ? ["version"] : [])],
    one.settings,
    other.settings,
  );
  return [
    ["environment", shared(one.environment, other.environment)],
    ["settings", [...settings, ...shared(one.engine?.info, other.engine?.info)]],
  ];
}

/** Doubts about one side's own runs. */
export function notesOnSide(side: string, runs: Run[]): string[] {
  const suspects = runs.filter(({ verdict }) => verdict === "suspect");
  const doubts = suspects.flatMap(({ findings }) => (findings as Finding[]).filter(makesSuspect));
  const codes = new Set(doubts.map(({ code }) => code));
  const failed = runs.reduce((sum, { requests }) => sum + requests.failed, 0);
  const sent = runs.reduce((sum, { requests }) => sum + requests.sent, 0);
  const mixed = new Set(runs.flatMap((run) => conditions(runs[0] as Run, run).flatMap(([, found]) => found)));
  return [
    suspects.length > 0 &&
      `Of the ${side}'s runs, ${suspects.length} of ${runs.length} had the verdict suspect (${[...codes].join(", ")}).`,
    failed > 0 && `Of the ${side}'s requests, ${percent(failed / sent)} failed, and are in no metric.`,
    mixed.size > 0 && `The ${side}'s runs differ among themselves: ${[...mixed].join("; ")}.`,
  ].filter((note) => note !== false);
}

/** What differs between the sides, and may be the cause of a change. */
export function notesOnPair(baseline: Run[], candidate: Run[]): string[] {
  const [one, other] = [baseline[0], candidate[0]] as [Run, Run];
  const thrashed = [...baseline, ...candidate].some(({ findings }) =>
    findings.some(({ code }) => code === "kv-thrash"),
  );
  const cacheSizes = thrashed ? differences(["blockCount"], one.engine?.info ?? {}, other.engine?.info ?? {}) : [];
  return [...conditions(one, other), ["KV cache size, which ran out", cacheSizes] as const]
    .filter(([, found]) => found.length > 0)
    .map(([topic, found]) => `The sides differ in ${topic}: ${found.join("; ")}.`);
}
