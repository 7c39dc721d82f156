import { InputError } from "../../errors.ts";
import { seededRandom } from "../../random.ts";
import type { OnePrompt } from "../datasets/dataset.ts";
import { type PromptFile, readConversations } from "../datasets/file.ts";
import { countSkip, type SkipCounts } from "../datasets/skips.ts";
import { counted, grouped } from "../words.ts";
import { buildAlphabet } from "./alphabet.ts";
import { buildLengthFilter, measureConversation } from "./length-filter.ts";
import { append, type SharedList, valueAt } from "./shared-list.ts";
import { type ListSource, tagLength } from "./sources.ts";
import { computeFingerprint, noneUsable, type SpecOptions, skipNotices, tooFew, type WorkloadSpec } from "./spec.ts";
import type { TurnSpec } from "./turn-spec.ts";
import { DEFAULT_COUNT, type WorkloadOptions } from "./types.ts";

/** A run that only time ends draws no more records than this before it starts. */
const MAX_TIMED_DRAW = 20_000;

/** Shuffles from the front, so a smaller sample is the start of a larger one with the same seed. */
function* shuffled<T>(items: readonly T[], seed: number): Generator<T> {
  const random = seededRandom(seed);
  const rest = [...items];
  for (let at = 0; at < rest.length; at++) {
    const pick = at + Math.floor(random() * (rest.length - at));
    yield rest[pick] as T;
    rest[pick] = rest[at] as T;
  }
}

function requireTokenizer(name: string, { tokenizer, form = "ids" }: WorkloadOptions): void {
  if (tokenizer || form !== "ids") return;
  throw new InputError(
    `The model has no tokenizer to read ${name} with. Add --tokenizer, or use a synthetic dataset like random:in=512,out=128.`,
  );
}

function promptParts({ history = [], content }: TurnSpec): (string | Int32Array)[] {
  return [...history.flatMap((message) => [`${message.role}`, `${message.content}`]), content];
}

function* fingerprintParts(count: number, conversations: SharedList<TurnSpec[]>, size: number) {
  yield `${count}`;
  for (let at = 0; at < size; at++) {
    for (const turnSpec of valueAt(conversations, at)) yield* [...promptParts(turnSpec), `${turnSpec.outputTokens}`];
  }
}

async function drawUsable(file: PromptFile, wanted: number, options: WorkloadOptions) {
  const { seed = 0, shuffle = true, turns = 1, onProgress } = options;
  const filter = buildLengthFilter(file, options);
  const conversations: SharedList<TurnSpec[]> = { chunks: [], places: [] };
  const laterTurns: number[] = [];
  const distinct = new Set<string>();
  const skipped: SkipCounts = { ...file.skipped };
  const seen = { drawn: 0, cutShort: 0, answered: 0 };
  const progress = { label: "Sampling", total: Math.min(wanted, file.prompts.length), unit: "steps" } as const;
  for await (const conversation of readConversations(file, shuffle ? shuffled(file.prompts, seed) : file.prompts)) {
    seen.drawn++;
    const turnSpecs = await measureConversation(conversation, filter, options);
    if (typeof turnSpecs === "string") countSkip(skipped, turnSpecs);
    else {
      const [{ answer, outputTokens }] = conversation.turns;
      if (answer !== undefined && outputTokens === undefined) seen.answered++;
      if (turnSpecs.length < Math.min(turns, conversation.turns.length)) seen.cutShort++;
      append(conversations, turnSpecs);
      distinct.add(computeFingerprint(promptParts(turnSpecs[0] as TurnSpec)));
      if (laterTurns.push(turnSpecs.length - 1) === wanted) break;
    }
    onProgress?.({ ...progress, done: laterTurns.length, finished: false });
  }
  onProgress?.({ ...progress, done: laterTurns.length, finished: true });
  return { conversations, laterTurns, usable: laterTurns.length, distinct: distinct.size, skipped, ...seen };
}

type Sample = Awaited<ReturnType<typeof drawUsable>>;

function listNotices(file: PromptFile, sample: Sample, count: number, options: WorkloadOptions): string[] {
  const { usable, drawn, cutShort } = sample;
  const scope = drawn < file.prompts.length ? ` (lengths were checked only in the ${grouped(drawn)} drawn)` : "";
  const notices = skipNotices(file.name + scope, sample.skipped);
  if (options.count === undefined && !options.remote && count < DEFAULT_COUNT) {
    notices.push(
      `${file.name} has ${counted(usable, "usable record")}, fewer than the default -n of ` +
        `${grouped(DEFAULT_COUNT)}. Using them all.`,
    );
  }
  if (count === Infinity) {
    notices.push(`If time remains after ${counted(usable, "record")} of ${file.name}, their prompts are repeated.`);
  }
  if (sample.answered > 0 && !options.tokenizer && options.maxTokens === undefined) {
    notices.push("Output lengths are estimated from the answers' characters. Add --tokenizer to count their tokens.");
  }
  if (cutShort > 0) {
    notices.push(
      `Later turns are left out of ${counted(cutShort, "conversation")}, being over --max-prompt-len, ` +
        "--max-total-len or the context length.",
    );
  } else if ((options.turns ?? 1) > 1 && !sample.laterTurns.some(Boolean)) {
    notices.push(`--turns has no effect: no record drawn from ${file.name} has a second turn.`);
  }
  return notices;
}

function laterTurnsIn(count: number, { laterTurns, usable }: Sample): number {
  const times = (at: number) => Math.ceil((count - at) / usable);
  return laterTurns.reduce((sum, later, at) => (later > 0 ? sum + later * times(at) : sum), 0);
}

export async function buildSampledSpec(file: PromptFile, options: SpecOptions): Promise<WorkloadSpec> {
  const { remote, repeat, key, cacheBust = true, defaultCount = DEFAULT_COUNT } = options;
  const isTimed = options.count === Infinity;
  const wanted = isTimed ? MAX_TIMED_DRAW : (options.count ?? (remote ? Infinity : DEFAULT_COUNT));
  const mustSuffice = options.count !== undefined && !isTimed && !repeat;
  // The exact number of usable records is not worth tokenizing a large file for.
  if (mustSuffice && wanted > file.prompts.length && file.prompts.length > DEFAULT_COUNT) {
    throw tooFew(file.name, wanted, `at most ${counted(file.prompts.length, "usable record")}`);
  }
  requireTokenizer(file.name, options);
  const tags = remote ? { alphabet: await buildAlphabet(options), key, warmUpOnly: !cacheBust } : undefined;
  const tagTokens = tags && cacheBust ? tagLength(tags.alphabet) + 1 : 0;
  const sessionLen = options.sessionLen && options.sessionLen - tagTokens;
  const sample = await drawUsable(file, wanted, { ...options, sessionLen });
  const { conversations, usable } = sample;
  if (usable === 0) throw noneUsable(file.name, sample.skipped);
  if (mustSuffice && usable < wanted) throw tooFew(file.name, wanted, counted(usable, "usable record"));

  const count = options.count ?? (repeat ? Math.max(usable, defaultCount) : usable);
  return {
    source: { kind: "list", conversations, ...(tags && { tags }) },
    count,
    laterTurns: laterTurnsIn(count, sample),
    fingerprint: computeFingerprint(fingerprintParts(count, conversations, usable)),
    repeatedPrompts: (isTimed ? usable : count) - sample.distinct,
    skipped: sample.skipped,
    notices: listNotices(file, sample, count, options),
  };
}

export async function buildOnePromptSpec({ name, text }: OnePrompt, options: WorkloadOptions): Promise<WorkloadSpec> {
  requireTokenizer(name, options);
  const unfiltered = { minTokens: 0, maxPromptLen: Infinity, maxTotalLen: Infinity };
  const source: ListSource = { kind: "list", conversations: { chunks: [], places: [] } };
  const turnSpecs = await measureConversation({ history: [], turns: [{ prompt: text }] }, unfiltered, options);
  append(source.conversations, turnSpecs as TurnSpec[]);
  const count = options.count ?? options.defaultCount ?? DEFAULT_COUNT;
  return {
    source,
    count,
    fingerprint: computeFingerprint(fingerprintParts(count, source.conversations, 1)),
    repeatedPrompts: count === Infinity ? 0 : count - 1,
    sharesPrefixes: true,
    notices: [],
  };
}
