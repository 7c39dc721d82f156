import { InputError } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import { fieldsOf, firstOf, isBlank, lengthIn, NAMES, numberIn, plainName, UNIT_MS } from "./fields.ts";
import type { SkipReason } from "./skips.ts";
import { type BareTimes, refuseUnsureUnit, TIME_UNITS, type TimeUnit, timeIn } from "./times.ts";
import { type AgentSession, readWekaSession } from "./weka.ts";

export interface TraceLayout {
  name: string;
  /** As the trace spells them. */
  columns: Partial<Record<"time" | "input" | "output" | "session", string>>;
  /** What a time that is a bare number counts. */
  unitMs: number;
  /** As `--time-unit` gave it. */
  timeUnit?: TimeUnit | undefined;
  /** How its bare times could be misread: as seconds where they are days, or as milliseconds where they are seconds. */
  doubt?: "days" | "seconds" | undefined;
  /** The plain names of the first record's other fields, which the replay leaves out. */
  unused: string[];
}

/** One record: a request, or the first request of a Weka session. */
export interface Arrival {
  /** Undefined in a trace with no times, and for a session's later turns that give a delay. */
  timeMs: number | undefined;
  inputTokens: number;
  outputTokens: number;
  /** One for each block of the prompt. Equal ids stand for equal blocks. */
  blockIds: unknown[];
  /** Rows with the same id are the turns of one conversation. */
  session?: string | undefined;
  /** The think time before a later turn. */
  delayMs?: number | undefined;
  agentSession?: AgentSession;
}

/** A published trace, known by its columns: the time, the two lengths, and any that tell it from the next. */
interface Publisher extends Pick<TraceLayout, "name" | "unitMs" | "doubt"> {
  columns: [string, string, string, ...string[]];
  /** Its other columns, which do not shape the load. */
  labels?: string[];
}

const PUBLISHERS: Publisher[] = [
  { name: "Azure trace", columns: ["TIMESTAMP", "ContextTokens", "GeneratedTokens"], unitMs: 1000, doubt: "days" },
  {
    name: "BurstGPT trace",
    columns: ["Timestamp", "Request tokens", "Response tokens"],
    unitMs: 1000,
    labels: ["Model", "Total tokens", "Log Type", "Elapsed time"],
  },
  {
    name: "Qwen-Bailian trace",
    columns: ["timestamp", "input_length", "output_length", "parent_chat_id"],
    unitMs: 1000,
    labels: ["chat_id", "type", "turn"],
  },
  { name: "Mooncake trace", columns: ["timestamp", "input_length", "output_length"], unitMs: 1, doubt: "seconds" },
  {
    name: "Vidur trace",
    columns: ["arrived_at", "num_prefill_tokens", "num_decode_tokens"],
    unitMs: UNIT_MS.arrived_at,
    labels: ["num_total_tokens", "pd_ratio"],
  },
];

const WEKA: TraceLayout = { name: "Weka trace", columns: {}, unitMs: 1000, unused: [] };
const HASH_IDS = "hash_ids";
const DELAYS = NAMES.delay.map((name) => ({ name, field: plainName(name), unitMs: UNIT_MS[name] }));

/** The trace that these plain names are the columns of, and a column that it needs and lacks. */
export function detectTraceLayout(
  names: string[],
  timeUnit?: TimeUnit,
): { layout: TraceLayout; missing: string[] } | undefined {
  const has = (name: string) => names.includes(plainName(name));
  if (has("block_size") && has("requests")) return { layout: { ...WEKA, timeUnit }, missing: [] };
  const publisher = PUBLISHERS.find(
    ({ columns }) => columns.slice(0, 3).filter(has).length >= 2 && columns.slice(3).every(has),
  );
  const find = (at: number, known: readonly string[]) => [publisher?.columns[at] ?? [], known].flat().find(has);
  const [time, input, output] = [find(0, NAMES.time), find(1, NAMES.inputTokens), find(2, NAMES.outputTokens)];
  if (!publisher && !(input && output)) return undefined;

  const session = NAMES.session.find(has);
  const isPublishers = time === publisher?.columns[0];
  const ownUnitMs = isPublishers ? publisher?.unitMs : UNIT_MS[time as keyof typeof UNIT_MS];
  const doubt = isPublishers ? publisher?.doubt : time === "timestamp" ? "seconds" : undefined;
  const known = [time, input, output, session, HASH_IDS, publisher?.columns, publisher?.labels, session && NAMES.delay];
  const used = known.flat().map((name) => plainName(name ?? ""));
  const layout: TraceLayout = {
    name: publisher?.name ?? "trace of lengths",
    columns: { time, input, output, session },
    unitMs: timeUnit ? TIME_UNITS[timeUnit] : (ownUnitMs ?? 1),
    timeUnit,
    doubt: timeUnit ? undefined : doubt,
    unused: names.filter((name) => name !== "" && !used.includes(name)),
  };
  const missing = publisher?.columns.slice(1, 3).filter((_, at) => ![input, output][at]) ?? [];
  return { layout, missing };
}

function readAgentSession(path: string, record: unknown): Arrival | SkipReason {
  const agentSession = readWekaSession(path, record);
  const [first] = agentSession.requests;
  if (!first) return "no-tokens";
  const { inputTokens, outputTokens, blockIds } = first;
  return { timeMs: undefined, inputTokens, outputTokens, blockIds, agentSession };
}

export function arrivalReader(path: string, layout: TraceLayout): (record: unknown) => Arrival | SkipReason {
  const { name, columns, unitMs, timeUnit } = layout;
  if (name === WEKA.name) {
    if (timeUnit === "ms") throw new InputError(`${path} is a Weka trace, which counts seconds. Drop --time-unit.`);
    return (record) => readAgentSession(path, record);
  }
  const [time, input, output] = [columns.time, columns.input, columns.output].map((each) => plainName(each ?? ""));
  const [sessions, times] = [NAMES.session.map(plainName), NAMES.time.map(plainName)];
  const hashIds = plainName(HASH_IDS);

  function readDelay(fields: Fields): number | undefined {
    const delay = DELAYS.find(({ field }) => !isBlank(fields[field]));
    if (!delay) return undefined;
    const amount = numberIn(fields[delay.field]);
    if (amount >= 0) return amount * (timeUnit && delay.name === "delay" ? unitMs : delay.unitMs);
    const found = JSON.stringify(fields[delay.field]).slice(0, 40);
    throw new InputError(`${path} has ${found} as a "${delay.name}". It must be a number of at least 0.`);
  }

  function readTime(fields: Fields, isInSession: boolean): number | undefined | SkipReason {
    if (!time) {
      if (isBlank(firstOf(fields, times))) return undefined;
      throw new InputError(`${path} has rows with a time, but its first row has none. Give that row a time.`);
    }
    const cell = fields[time];
    if (isInSession && isBlank(cell)) return undefined;
    const timeMs = timeIn(cell, unitMs);
    if (Number.isFinite(timeMs)) return timeMs;
    // A row of totals or of units has no digits here. One that has would be a request lost.
    if (typeof cell !== "string" || !/^\d|\d:\d\d/.test(cell)) return "no-time";
    throw new InputError(
      `${path} has a time that can't be read for certain: ${JSON.stringify(cell)}. Write ${columns.time} like ` +
        `2024-01-31 18:17:03.98, or as ${unitMs === 1 ? "milliseconds" : "seconds"} like 1234.5.`,
    );
  }

  return (record) => {
    const fields = fieldsOf(record);
    const id = firstOf(fields, sessions);
    const session = isBlank(id) ? undefined : JSON.stringify(id);
    const timeMs = readTime(fields, session !== undefined);
    if (typeof timeMs === "string") return timeMs;
    const inputTokens = lengthIn(fields[input as string]);
    const outputTokens = lengthIn(fields[output as string]);
    if (inputTokens === undefined || outputTokens === undefined) return "bad-length";
    if (inputTokens === 0 || outputTokens === 0) return "no-tokens";
    const blockIds = readBlockIds(fields[hashIds]);
    return { timeMs, inputTokens, outputTokens, blockIds, session, delayMs: session ? readDelay(fields) : undefined };
  };
}

/** A table has the list as text, such as `[1, 2]` or `1 2`. */
function readBlockIds(cell: unknown): unknown[] {
  if (Array.isArray(cell)) return cell;
  return ((isObject(cell) ? "" : `${cell ?? ""}`).match(/[\w-]+/g) ?? []).map((id) =>
    /^\d{1,15}$/.test(id) ? Number(id) : id,
  );
}

/** The years 2000 to 2099, as a spreadsheet counts their days. */
const DAY_NUMBERS = { from: 36_526, to: 73_051 };

/** Refuses a trace whose times, here in milliseconds, may be in another unit than it was read in. */
export function checkTimeUnit(path: string, { columns, unitMs, doubt }: TraceLayout, timesMs: BareTimes): void {
  if (doubt === "seconds") refuseUnsureUnit(path, `${columns.time}`, timesMs);
  // A spreadsheet writes a date that has lost its format as a number of days.
  const [first, last] = [timesMs.first / unitMs, timesMs.last / unitMs];
  if (doubt !== "days" || !(DAY_NUMBERS.from <= first && first <= last && last < DAY_NUMBERS.to)) return;
  throw new InputError(
    `${path} has times such as ${Number(first.toFixed(5))}, which may be seconds or a spreadsheet's count of days. ` +
      `Format ${columns.time} like 2024-01-31 18:17:03.98, or count the seconds from 0.`,
  );
}
