import { InputError } from "../../errors.ts";
import { seededRandom } from "../../random.ts";
import type { OnePrompt } from "../datasets/dataset.ts";
import { type PromptFile, readConversations } from "../datasets/file.ts";
import { countSkip, type SkipCounts } from "../datasets/skips.ts";
import { counted, grouped } from "../words.ts";
import { alphabetOf } from "./alphabet.ts";
import { type Draft, type DraftOptions, noneUsable, skipNotices, tooFew } from "./draft.ts";
import { fingerprintOf } from "./fingerprint.ts";
import { filterOf, measured } from "./length-filter.ts";
import { append, type SharedList, valueAt } from "./shared-list.ts";
import { type ListSource, tagLength, type Utterance } from "./sources.ts";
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
    `The model has no tokenizer to read ${name} with. Add --tokenizer, or use a shape like random:in=512,out=128.`,
  );
}

function promptParts({ history = [], content }: Utterance): (string | Int32Array)[] {
  return [...history.flatMap((message) => [message.role, message.content]), content];
}

function* fingerprintParts(count: number, conversations: SharedList<Utterance[]>, size: number) {
  yield `${count}`;
  for (let at = 0; at < size; at++) {
    for (const utterance of valueAt(conversations, at)) yield* [...promptParts(utterance), `${utterance.outputTokens}`];
  }
}

async function drawUsable(file: PromptFile, wanted: number, options: WorkloadOptions) {
  const { seed = 0, shuffle = true, turns = 1, onProgress } = options;
  const filter = filterOf(file, options);
  const conversations: SharedList<Utterance[]> = { chunks: [], places: [] };
  const laterTurns: number[] = [];
  const distinct = new Set<string>();
  const skipped: SkipCounts = { ...file.skipped };
  const seen = { drawn: 0, cutShort: 0, answered: 0 };
  const progress = { label: "Sampling", total: Math.min(wanted, file.prompts.length), unit: "steps" } as const;
  for await (const conversation of readConversations(file, shuffle ? shuffled(file.prompts, seed) : file.prompts)) {
    seen.drawn++;
    const utterances = await measured(conversation, filter, options);
    if (typeof utterances === "string") countSkip(skipped, utterances);
    else {
      const [{ answer, outputTokens }] = conversation.turns;
      if (answer !== undefined && outputTokens === undefined) seen.answered++;
      if (utterances.length < Math.min(turns, conversation.turns.length)) seen.cutShort++;
      append(conversations, utterances);
      distinct.add(fingerprintOf(promptParts(utterances[0] as Utterance)));
      if (laterTurns.push(utterances.length - 1) === wanted) break;
    }
    onProgress?.({ ...progress, done: laterTurns.length, finished: false });
  }
  onProgress?.({ ...progress, done: laterTurns.length, finished: true });
  return { conversations, laterTurns, usable: laterTurns.length, distinct: distinct.size, skipped, ...seen };
}

type Sample = Awaited<ReturnType<typeof drawUsable>>;

function noticesOf(file: PromptFile, sample: Sample, count: number, options: WorkloadOptions): string[] {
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
        "--max-total-len or the session length.",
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

export async function sampledDraft(file: PromptFile, options: DraftOptions): Promise<Draft> {
  const { remote, repeat, key, cacheBust = true, defaultCount = DEFAULT_COUNT } = options;
  const isTimed = options.count === Infinity;
  const wanted = isTimed ? MAX_TIMED_DRAW : (options.count ?? (remote ? Infinity : DEFAULT_COUNT));
  const mustSuffice = options.count !== undefined && !isTimed && !repeat;
  // The exact number of usable records is not worth tokenizing a large file for.
  if (mustSuffice && wanted > file.prompts.length && file.prompts.length > DEFAULT_COUNT) {
    throw tooFew(file.name, wanted, `at most ${counted(file.prompts.length, "usable record")}`);
  }
  requireTokenizer(file.name, options);
  const tags = remote ? { alphabet: await alphabetOf(options), key, warmUpOnly: !cacheBust } : undefined;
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
    fingerprint: fingerprintOf(fingerprintParts(count, conversations, usable)),
    repeatedPrompts: (isTimed ? usable : count) - sample.distinct,
    notices: noticesOf(file, sample, count, options),
  };
}

export async function onePromptDraft({ name, text }: OnePrompt, options: WorkloadOptions): Promise<Draft> {
  requireTokenizer(name, options);
  const unfiltered = { minTokens: 0, maxPromptLen: Infinity, maxTotalLen: Infinity };
  const source: ListSource = { kind: "list", conversations: { chunks: [], places: [] } };
  const utterances = await measured({ history: [], turns: [{ prompt: text }] }, unfiltered, options);
  append(source.conversations, utterances as Utterance[]);
  const count = options.count ?? options.defaultCount ?? DEFAULT_COUNT;
  return {
    source,
    count,
    fingerprint: fingerprintOf(fingerprintParts(count, source.conversations, 1)),
    repeatedPrompts: count === Infinity ? 0 : count - 1,
    sharesPrefixes: true,
    notices: [],
  };
}
