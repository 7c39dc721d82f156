// The workload of a file of prompts, or of one prompt.
import { InputError } from "../../errors.ts";
import { seededRandom } from "../../random.ts";
import type { OnePrompt } from "../datasets/dataset.ts";
import { type PromptFile, readConversations } from "../datasets/prompt-file.ts";
import { SHAREGPT } from "../datasets/sharegpt.ts";
import { countSkip, type SkipCounts } from "../datasets/skips.ts";
import { toMicrosecond } from "../record.ts";
import { counted, grouped, listSome, printable } from "../words.ts";
import { batchInputs } from "./inputs.ts";
import { buildLengthFilter } from "./length-filter.ts";
import { type Measured, type MeasureOptions, measureConversation } from "./measure.ts";
import { Sample } from "./sample.ts";
import {
  isUnfiltered,
  listLostTraffic,
  noneUsable,
  type SpecOptions,
  skipNotices,
  tooFew,
  type WorkloadSpec,
} from "./spec.ts";
import { buildTokenPool } from "./synthetic-prompt.ts";
import { countTagTokens } from "./tags.ts";
import type { TurnSpec } from "./types.ts";
import { DEFAULT_COUNT, type WorkloadOptions } from "./types.ts";

/** A run that only time ends draws no more records than this before it starts. */
const MAX_TIMED_DRAW = 20_000;
/** Records that share this much of their tokens are expected to hit the prefix cache. */
const LEAST_SHARING = 0.01;
const MOST_LOSSES_NAMED = 12;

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

function checkBatching({ name, summary, times }: PromptFile, { inputsPerRequest = 1 }: WorkloadOptions): void {
  if (inputsPerRequest === 1 || (summary.apis.size + summary.models.size + summary.laterRows === 0 && !times)) return;
  throw new InputError(
    `--inputs-per-request joins plain texts, but each record of ${name} is a request of its own. Drop the flag.`,
  );
}

export function chooseMeasureOptions({ summary, layout }: PromptFile, options: WorkloadOptions): MeasureOptions {
  const keepsRoutes = options.api !== undefined && summary.apis.size > 1;
  return { ...options, keepsRoutes, skipsSystem: layout === SHAREGPT };
}

async function drawUsable(file: PromptFile, wanted: number, given: WorkloadOptions) {
  const options = chooseMeasureOptions(file, given);
  const { seed = 0, shuffle = true, speed = 1, durationS = Infinity, inputsPerRequest = 1, onProgress } = options;
  const { times, prompts } = file;
  const filter = buildLengthFilter(file, options);
  const sample = new Sample(options.form === "messages");
  const skipped: SkipCounts = { ...file.skipped };
  const lost = new Map<string, number>();
  const seen = { drawn: 0, cutShort: 0, answered: 0, withoutSystem: 0, withUnsentTurns: 0, lastMs: 0 };
  const total = Math.min(wanted, Math.ceil(prompts.length / inputsPerRequest));
  const progress = { label: "Sampling", total, unit: "steps" } as const;
  const batch: TurnSpec[] = [];
  let firstMs: number | undefined;
  let isPastDuration = false;

  function setArrivals({ turns, turnSpecs }: Measured): number {
    for (const [at, { time }] of turns.entries()) {
      const timeMs = times && time ? times.toMs(time) : Number.NaN;
      firstMs ??= timeMs;
      if (timeMs >= firstMs) (turnSpecs[at] as TurnSpec).arrivalMs = toMicrosecond((timeMs - firstMs) / speed);
    }
    return turnSpecs[0]?.arrivalMs ?? 0;
  }

  for await (const rows of readConversations(file, shuffle && !times ? shuffled(prompts, seed) : prompts)) {
    seen.drawn++;
    const measured = await measureConversation(rows, filter, options);
    if (typeof measured === "string") countSkip(skipped, measured);
    else {
      const arrivalMs = setArrivals(measured);
      isPastDuration = arrivalMs > 1000 * durationS;
      if (isPastDuration) break;
      const [{ turns, history, session }] = rows;
      seen.lastMs = arrivalMs;
      if (turns[0].answer !== undefined && turns[0].outputTokens === undefined) seen.answered++;
      if (measured.isCutShort) seen.cutShort++;
      if (options.skipsSystem && options.form !== "messages" && history.length > 0) seen.withoutSystem++;
      if (options.turns === undefined && session !== undefined && turns.length > measured.turns.length) {
        seen.withUnsentTurns++;
      }
      for (const what of measured.lost) lost.set(what, (lost.get(what) ?? 0) + 1);
      if (inputsPerRequest === 1) sample.add(measured.turnSpecs);
      else if (batch.push(...measured.turnSpecs) >= inputsPerRequest) sample.add([batchInputs(batch.splice(0))]);
      if (sample.size === wanted) break;
    }
    onProgress?.({ ...progress, done: sample.size, finished: false });
  }
  if (batch.length > 0) sample.add([batchInputs(batch)]);
  onProgress?.({ ...progress, done: sample.size, finished: true });
  return { sample, skipped, lost, isPastDuration, ...seen };
}

type Draw = Awaited<ReturnType<typeof drawUsable>>;

function listNotices(file: PromptFile, draw: Draw, count: number, options: WorkloadOptions): string[] {
  const { sample, drawn, cutShort } = draw;
  const scope = drawn < file.prompts.length ? ` (lengths were checked only in the ${grouped(drawn)} drawn)` : "";
  const notices = [...skipNotices(file.name + scope, draw.skipped), ...file.summary.notices(file.name)];
  if (options.count === undefined && !options.remote && count < DEFAULT_COUNT) {
    notices.push(
      `${file.name} has ${counted(sample.size, "usable record")}, fewer than the default -n of ` +
        `${grouped(DEFAULT_COUNT)}. Using them all.`,
    );
  }
  if (count === Infinity) {
    notices.push(
      `If time remains after ${counted(sample.size, "record")} of ${file.name}, their prompts are repeated.`,
    );
  }
  if (file.times && count === sample.size) {
    const hint = options.speed === undefined ? " --speed changes that." : "";
    notices.push(`${file.name} has times, so its last record is due after ${grouped(draw.lastMs / 1000, 1)} s.${hint}`);
  }
  if (draw.answered > 0 && !options.tokenizer && options.maxTokens === undefined && options.form !== "inputs") {
    notices.push("Output lengths are estimated from the answers' characters. Add --tokenizer to count their tokens.");
  }
  if (draw.withoutSystem > 0) {
    const conversations = counted(draw.withoutSystem, "conversation");
    notices.push(`The system turn of ${conversations} is skipped, as other tools skip ShareGPT's.`);
  }
  if (draw.withUnsentTurns > 0) {
    notices.push(`Only the first turn of ${counted(draw.withUnsentTurns, "session")} is sent. Add --turns all.`);
  }
  if (cutShort > 0) {
    notices.push(
      `Later turns are left out of ${counted(cutShort, "conversation")}, being over --max-prompt-len, ` +
        "--max-total-len or the context length.",
    );
  } else if ((options.turns ?? 1) > 1 && sample.starts.at(-1) === sample.size) {
    notices.push(`--turns has no effect: no record drawn from ${file.name} has a second turn.`);
  }
  return notices;
}

function listChanges(file: PromptFile, { skipped, cutShort, lost }: Draw, options: WorkloadOptions): string[] {
  const changes = [...file.summary.changes(), ...listLostTraffic(file, skipped, options)];
  if (cutShort > 0 && isUnfiltered(file, options))
    changes.push(`${counted(cutShort, "conversation")} stopped at a turn over the context length.`);
  return [...changes, ...describeLosses(lost, options)];
}

function describeLosses(lost: Map<string, number>, { form = "ids" }: WorkloadOptions): string[] {
  if (lost.size === 0) return [];
  const takes = { ids: "token ids", text: "plain text", messages: "chats", inputs: "plain text" }[form];
  const losses = [...lost].map(([what, records]) => `${printable(what, 40)} (${counted(records, "record")})`);
  return [`The target is sent ${takes}, which leaves out ${listSome(losses, MOST_LOSSES_NAMED)}.`];
}

function countLaterTurns(count: number, { starts, size }: Sample): number {
  let laterTurns = 0;
  for (let at = 0; at < size; at++) {
    const later = (starts[at + 1] as number) - (starts[at] as number) - 1;
    if (later > 0) laterTurns += later * Math.ceil((count - at) / size);
  }
  return laterTurns;
}

export async function buildSampledSpec(file: PromptFile, options: SpecOptions): Promise<WorkloadSpec> {
  const { remote, repeat, key, cacheBust = true, defaultCount = DEFAULT_COUNT, speed = 1 } = options;
  const isEndless = options.count === Infinity;
  const wanted = isEndless && !file.times ? MAX_TIMED_DRAW : (options.count ?? (remote ? Infinity : DEFAULT_COUNT));
  const mustSuffice = options.count !== undefined && !isEndless && !repeat;
  // The exact number of usable records is not worth tokenizing a large file for.
  if (mustSuffice && wanted > file.prompts.length && file.prompts.length > DEFAULT_COUNT) {
    throw tooFew(file.name, wanted, `at most ${counted(file.prompts.length, "usable record")}`);
  }
  requireTokenizer(file.name, options);
  checkBatching(file, options);
  const tags = remote ? { pool: await buildTokenPool(options), key, warmUpOnly: !cacheBust } : undefined;
  const sessionLen = options.sessionLen && options.sessionLen - (tags && cacheBust ? countTagTokens(tags.pool) : 0);
  const draw = await drawUsable(file, wanted, { ...options, sessionLen });
  const { sample, lastMs, isPastDuration } = draw;
  const { size, turns, starts } = sample;
  if (size === 0) throw noneUsable(file.name, draw.skipped);
  if (mustSuffice && size < wanted && !isPastDuration) {
    const unit = (options.inputsPerRequest ?? 1) > 1 ? `texts for ${counted(size, "request")}` : undefined;
    throw tooFew(file.name, wanted, unit ?? counted(size, "usable record"));
  }

  // A file with times ends at its end, as a trace does.
  const endsEarly = file.times && (isPastDuration || !repeat);
  const count = endsEarly ? size : (options.count ?? (repeat && !file.times ? Math.max(size, defaultCount) : size));
  // A pass follows the one before after the mean gap.
  const lapMs = lastMs > 0 ? toMicrosecond((lastMs * size) / (size - 1)) : 1000 / speed;
  return {
    source: { kind: "list", turns, starts, lapMs, repeatsOnPurpose: !cacheBust, ...(tags && { tags }) },
    count,
    laterTurns: countLaterTurns(count, sample),
    fingerprint: sample.fingerprint(count),
    repeatedPrompts: (count === Infinity ? size : count) - sample.distinct,
    sharesPrefixes: sample.mostCacheableShare >= LEAST_SHARING,
    timed: file.times !== undefined,
    skipped: draw.skipped,
    notices: listNotices(file, draw, count, options),
    uses: sample.uses,
    changes: listChanges(file, draw, options),
  };
}

export async function buildOnePromptSpec({ name, text }: OnePrompt, options: WorkloadOptions): Promise<WorkloadSpec> {
  requireTokenizer(name, options);
  const unfiltered = { minTokens: 0, maxPromptLen: Infinity, maxTotalLen: Infinity };
  const measured = await measureConversation([{ history: [], turns: [{ prompt: text }] }], unfiltered, options);
  const sample = new Sample(options.form === "messages");
  sample.add((measured as Measured).turnSpecs);
  const count = options.count ?? options.defaultCount ?? DEFAULT_COUNT;
  return {
    source: { kind: "list", turns: sample.turns, starts: sample.starts, repeatsOnPurpose: true },
    count,
    fingerprint: sample.fingerprint(count),
    repeatedPrompts: count === Infinity ? 0 : count - 1,
    sharesPrefixes: true,
    notices: [],
  };
}
