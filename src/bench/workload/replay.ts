import { NAMES, plainName } from "../datasets/fields.ts";
import type { TraceFile } from "../datasets/file.ts";
import { toMicrosecond } from "../record.ts";
import { counted, grouped, listSome } from "../words.ts";
import { blocksUpTo } from "./block-tree.ts";
import { append, type SharedList } from "./shared-list.ts";
import {
  computeFingerprint,
  isUnfiltered,
  listLostTraffic,
  noneUsable,
  type SpecOptions,
  skipNotices,
  tooFew,
  type WorkloadSpec,
} from "./spec.ts";
import { buildPromptConfig } from "./synthetic-prompt.ts";
import { type LoadedSession, TraceRows } from "./trace-rows.ts";
import { TRACE_COLUMNS, type TraceRequest, type TraceSession, type TraceSource } from "./trace-source.ts";
import { DEFAULT_COUNT } from "./types.ts";

/** A think time longer than this gets a notice, since the run may seem to hang. */
const LONG_WAIT_MS = 60_000;

/** Takes the run's prompts in order, and says how much of each an earlier one also had. */
class SeenBlocks {
  anyShared = false;
  readonly #parents: Int32Array;
  /** For each block, the longest prompt so far that has it. The block may have been partial there. */
  readonly #longest: Int32Array;

  constructor(parents: Int32Array) {
    this.#parents = parents;
    this.#longest = new Int32Array(parents.length);
  }

  add({ inputTokens, lastBlock }: Omit<TraceRequest, "outputTokens" | "cacheableTokens">, blockTokens: number): number {
    let shared = 0;
    for (const [at, block] of blocksUpTo(this.#parents, lastBlock).entries()) {
      const longest = this.#longest[block] as number;
      if (longest > 0) shared = Math.min((at + 1) * blockTokens, longest, inputTokens);
      this.#longest[block] = Math.max(longest, inputTokens);
    }
    this.anyShared ||= shared > 0;
    return shared;
  }
}

/** The rows to send, by their times, with when each is due. */
function chooseRows({ timesMs }: TraceRows, wanted: number, { speed = 1, durationS = Infinity }: SpecOptions) {
  const timeOf = (row: number) => timesMs[row] as number;
  const sorted = Uint32Array.from(timesMs.keys()).sort((a, b) => timeOf(a) - timeOf(b) || a - b);
  const dueMs = (row: number) => toMicrosecond((timeOf(row) - timeOf(sorted[0] as number)) / speed);
  const chosen = sorted.subarray(0, Math.min(wanted, sorted.length)).filter((row) => dueMs(row) <= 1000 * durationS);
  return { chosen, dueMs };
}

function packRows(loaded: TraceRows, { chosen, dueMs }: ReturnType<typeof chooseRows>, traceBlockTokens: number) {
  const parents = loaded.tree.parents();
  const seen = new SeenBlocks(parents);
  const rows = new Float64Array(new SharedArrayBuffer(Float64Array.BYTES_PER_ELEMENT * TRACE_COLUMNS * chosen.length));
  const sessions: SharedList<TraceSession> | undefined =
    loaded.sessions.size > 0 ? { chunks: [], places: [] } : undefined;
  for (const [at, row] of chosen.entries()) {
    const { blockTokens = traceBlockTokens, agent, later = [], startsS = [] } = loaded.sessions.get(row) ?? {};
    const [inputTokens, lastBlock] = [loaded.inputTokens[row] as number, loaded.lastBlocks[row] as number];
    const cacheableTokens = seen.add({ inputTokens, lastBlock }, blockTokens);
    const outputTokens = loaded.outputTokens[row] as number;
    rows.set([dueMs(row), inputTokens, outputTokens, lastBlock, cacheableTokens], TRACE_COLUMNS * at);
    if (!sessions) continue;
    const byStart = [...later.entries()].sort(([a], [b]) => (startsS[a] ?? 0) - (startsS[b] ?? 0));
    for (const [, request] of byStart) request.cacheableTokens = seen.add(request, blockTokens);
    append(sessions, { blockTokens, agent, later });
  }
  return { rows, sessions, parents, sharesPrefixes: seen.anyShared };
}

function describeSessions(sessions: LoadedSession[], file: TraceFile, options: SpecOptions) {
  const { name, summary } = file;
  const { turns = 1, speed } = options;
  const [notices, changes]: [string[], string[]] = [[], []];
  const cut = sessions.filter((session) => session.cut === "too-long").length;
  if (cut > 0) {
    const isAsked = !isUnfiltered(file, options);
    const limit = isAsked ? "--max-prompt-len, --max-total-len or the context length" : "the context length";
    (isAsked ? notices : changes).push(`${counted(cut, "session")} of ${name} stopped at a request over ${limit}.`);
  }
  let longestMs = 0;
  for (const { later } of sessions) for (const { delayMs } of later) longestMs = Math.max(longestMs, delayMs);
  if (longestMs > LONG_WAIT_MS)
    notices.push(`${name} has think times of up to ${grouped(longestMs / 1000)} s, before any --max-think-time.`);
  if (summary.laterRequests === 0) {
    if (turns > 1) notices.push("--turns has no effect on a trace with no sessions.");
    if (speed !== undefined && summary.starts.count === 0)
      notices.push("--speed has no effect on a trace with no times.");
  }
  return { notices, changes };
}

function describeFile({ name, summary, unused }: TraceFile): string[] {
  const { tokens, misfits } = summary.blocks();
  const quoted = unused.map((field) => JSON.stringify(field));
  const notices = [
    !summary.isOrdered && `The rows of ${name} are out of order. They are replayed by their times.`,
    misfits > 0 &&
      `hash_ids do not match the input lengths in ${counted(misfits, "row")}. Each is taken for ${tokens} tokens.`,
    unused.length > 0 &&
      `${name} is read as a trace, whose prompts are made up. These fields are not used: ` +
        `${listSome(quoted, 8)}. If one holds the prompts, name it with --column.`,
  ];
  return notices.filter((notice) => notice !== false);
}

export async function buildReplaySpec(file: TraceFile, options: SpecOptions): Promise<WorkloadSpec> {
  const { remote, repeat, key, seed = 0, speed } = options;
  const wanted = options.count ?? (remote ? Infinity : DEFAULT_COUNT);
  const loaded = new TraceRows(file, options);
  await loaded.read(wanted);
  const { skipped } = loaded;
  const choice = chooseRows(loaded, wanted, options);
  const usable = choice.chosen.length;
  if (usable === 0) throw noneUsable(file.name, skipped);
  const isWhole = loaded.isWhole && usable === loaded.timesMs.length;
  const noun = file.summary.laterRequests > 0 ? "session" : "request";
  const goesRound = isWhole && options.count !== undefined && usable < wanted;
  if (goesRound && !repeat && wanted < Infinity && options.durationS === undefined) {
    throw tooFew(file.name, wanted, counted(usable, noun === "session" ? "usable session" : "usable record"));
  }
  const count = goesRound && repeat ? wanted : usable;
  const timed = file.summary.starts.count > 0;
  const blockTokens = file.summary.blocks().tokens;
  const { sharesPrefixes, ...packed } = packRows(loaded, choice, blockTokens);
  const lastMs = packed.rows.at(-TRACE_COLUMNS) as number;
  // A pass follows the one before after the mean gap.
  const lapMs = lastMs > 0 ? toMicrosecond((lastMs * usable) / (usable - 1)) : 1000 / (speed ?? 1);
  const promptConfig = await buildPromptConfig(options);
  const source: TraceSource = {
    kind: "trace",
    ...packed,
    blockTokens,
    lapMs: timed ? lapMs : undefined,
    promptConfig,
    key,
  };

  const sessions: LoadedSession[] = [];
  let laterTurns = 0;
  for (const [at, row] of choice.chosen.entries()) {
    const session = loaded.sessions.get(row);
    if (session) sessions.push(session);
    if (session?.later.length) laterTurns += session.later.length * Math.ceil((count - at) / usable);
  }
  const { notices, changes } = describeSessions(sessions, file, options);
  changes.push(...listLostTraffic(file, skipped, options));
  for (const name of NAMES.extra) {
    if (file.unused.includes(plainName(name))) changes.push(`The request fields in "${name}" were not sent.`);
  }
  const where = loaded.isWhole ? file.name : `${file.name} (lengths were checked only in the part replayed)`;
  notices.unshift(...skipNotices(where, skipped), ...describeFile(file));
  if (!isWhole && options.count === undefined) {
    notices.push(`Only the first ${counted(usable, noun)} of ${file.name} are replayed. Raise -n for more.`);
  }
  if (timed && count === usable) {
    const hint = speed === undefined ? " --speed changes that." : "";
    notices.push(`The replay's last ${noun} is due after ${grouped(lastMs / 1000, 1)} s.${hint}`);
  }
  const parts = function* () {
    yield* [`trace ${count} ${seed}`, new Int32Array(packed.rows.buffer), packed.parents.subarray(1)];
    for (const { later } of sessions) yield JSON.stringify(later);
  };
  const fingerprint = computeFingerprint(parts());
  return { source, count, laterTurns, timed, fingerprint, sharesPrefixes, skipped, notices, changes };
}
