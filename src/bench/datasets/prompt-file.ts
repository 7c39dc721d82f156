// Checks every record of a file of prompts, and keeps only where each one lies.
import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import type { Api } from "../apis.ts";
import { grouped, listSome } from "../words.ts";
import type { Conversation } from "./conversation.ts";
import { fieldsOf } from "./fields.ts";
import { findImageFiles } from "./image-parts.ts";
import type { CheckedFile, FileIndexer } from "./indexer.ts";
import { REQUEST_LOG, readLayout } from "./layouts.ts";
import { PromptTimes } from "./prompt-times.ts";
import { isShareGpt, SHAREGPT } from "./sharegpt.ts";
import { countSkip, type SkipCounts } from "./skips.ts";
import type { ReadingOptions, RecordSource, Span } from "./source.ts";
import { PromptSummary } from "./summary.ts";
import { detectTraceLayout } from "./trace.ts";

/** A conversation's record, or the first row of a session. */
export interface PromptSpan extends Span {
  laterRows?: Span[];
  /** Orders it among the others by arrival. */
  time?: number;
}

export interface PromptFile extends CheckedFile {
  kind: "file";
  /** The conversations, whatever their lengths in tokens. If `times` is set, they are in order of arrival. */
  prompts: PromptSpan[];
  /** Set if every conversation has a time to be sent at. */
  times: PromptTimes | undefined;
  summary: PromptSummary;
  /** Undefined if the record is no longer one that was indexed. */
  read(record: unknown): Conversation | undefined;
}

function otherLayout(path: string, first: unknown, column: string | undefined): InputError {
  const keys = isObject(first) ? Object.keys(first).map((key) => JSON.stringify(key)) : undefined;
  const found = keys ? `has the keys ${listSome(keys, 8) || "(none)"}` : "is not an object";
  if (column !== undefined)
    return new InputError(`No record of ${path} has the field "${column}": the first ${found}.`);
  const trace = detectTraceLayout(Object.keys(fieldsOf(first)));
  const fix = trace
    ? `A trace also needs "${trace.missing}".`
    : 'Records need "conversations", "messages", "turns", "prompt", "instruction" or "input", and must be the ' +
      "top-level list or one a line. If another field holds the prompt, name it with --column.";
  return new InputError(
    `${path} has a layout that is not supported: no record has a prompt, and the first ${found}. ${fix}`,
  );
}

export function createPromptIndexer(
  source: RecordSource,
  first: unknown,
  options: ReadingOptions,
): FileIndexer<PromptFile> {
  const { name, field: column, imageFolders } = source;
  const reading = { column, maxTokens: options.maxTokens, timeUnit: options.timeUnit, isShareGpt: false };
  const begin = () => ({
    layouts: new Set<string>(),
    prompts: [] as PromptSpan[],
    sessions: new Map<string, PromptSpan>(),
    times: new PromptTimes(options.timeUnit),
    summary: new PromptSummary(),
    /** Each kind of record that names no API, as the APIs that it fits. */
    fitting: new Set<readonly Api[] | undefined>(),
    skipped: {} as SkipCounts,
  });
  let index = begin();
  let records = 0;

  function place(conversation: Conversation, span: PromptSpan, layout: string): void {
    const { session, turns } = conversation;
    const opening = session === undefined ? undefined : index.sessions.get(session);
    index.summary.add(conversation, opening !== undefined);
    if (opening) {
      opening.laterRows ??= [];
      opening.laterRows.push(span);
      return;
    }
    if (turns[0].time) span.time = index.times.add(turns[0].time, layout === REQUEST_LOG);
    if (session !== undefined) index.sessions.set(session, span);
    index.prompts.push(span);
  }

  /** Undefined unless the file is replayed at its times. */
  function orderByTime(): PromptTimes | undefined {
    const { prompts, times, summary } = index;
    if (times.field === undefined) return undefined;
    const untimed = prompts.filter(({ time }) => !Number.isFinite(time)).length;
    if (times.areLabels || untimed > 0) {
      summary.leaveTimes(times.field, times.areLabels ? 0 : untimed);
      return undefined;
    }
    times.checkUnit(name);
    prompts.sort((a, b) => (a.time as number) - (b.time as number));
    summary.replayTimes(times.spanMs);
    return times;
  }

  return {
    add({ value, start, length }) {
      // One such record makes it a ShareGPT file, in which no other layout counts.
      if (column === undefined && !reading.isShareGpt && isShareGpt(value)) {
        reading.isShareGpt = true;
        index = { ...begin(), skipped: records > 0 ? { "no-conversation": records } : {} };
      }
      records++;
      const found = readLayout(value, reading);
      if (!found) return countSkip(index.skipped, "no-prompt");
      index.layouts.add(found.layout);
      if (typeof found.reading === "string") return countSkip(index.skipped, found.reading);
      try {
        findImageFiles(found.reading, imageFolders);
      } catch (error) {
        throw error instanceof InputError
          ? new InputError(`${name}, record ${grouped(records)}: ${error.message}`)
          : error;
      }
      if (!found.reading.api) index.fitting.add(found.fittingApis);
      index.summary.addUnused(found.unused ?? [], found.reading.fields?.model !== undefined && !found.isWrapped);
      place(found.reading, { start, length }, found.layout);
    },
    finish(file) {
      const { layouts, prompts, summary, skipped, sessions } = index;
      if (layouts.size === 0) throw otherLayout(name, first, column);
      sessions.clear();
      // Where some records name an API, the others go to one of those that they fit, or else to chat.
      const named = [...summary.apis];
      const chooseApi = (fitting?: readonly Api[]) => fitting?.find((api) => named.includes(api)) ?? "chat";
      if (named.length > 0) for (const fitting of index.fitting) summary.apis.add(chooseApi(fitting));
      const read = (record: unknown) => {
        const { reading: conversation, fittingApis } = readLayout(record, reading) ?? {};
        if (typeof conversation !== "object") return undefined;
        if (named.length > 0) conversation.api ??= chooseApi(fittingApis);
        findImageFiles(conversation, imageFolders);
        return conversation;
      };
      const layout = reading.isShareGpt ? SHAREGPT : [...layouts].join(" and ");
      return { ...file, kind: "file", layout, skipped, prompts, times: orderByTime(), summary, read };
    },
  };
}

/** Each conversation as its rows: one, or those of a session. */
export async function* readConversations(
  file: PromptFile,
  spans: Iterable<PromptSpan>,
): AsyncGenerator<[Conversation, ...Conversation[]]> {
  const sizes: number[] = [];
  function* allRows() {
    for (const span of spans) {
      sizes.push(1 + (span.laterRows?.length ?? 0));
      yield* [span, ...(span.laterRows ?? [])];
    }
  }
  let rows: Conversation[] = [];
  for await (const record of file.source.recordsAt(allRows())) {
    const row = file.read(record);
    if (!row) throw new InputError(`${file.name} changed while it was being read. Run again.`);
    if (rows.push(row) < (sizes[0] as number)) continue;
    sizes.shift();
    yield rows as [Conversation];
    rows = [];
  }
}
