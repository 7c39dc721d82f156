import { readArrivals, type TraceFile } from "../datasets/file.ts";
import { countSkip } from "../datasets/skips.ts";
import type { Arrival } from "../datasets/trace.ts";
import { toMicrosecond } from "../record.ts";
import { counted, grouped } from "../words.ts";
import { resolveLengthLimits, tooLong } from "./length-filter.ts";
import { buildProse } from "./prose.ts";
import { computeFingerprint, noneUsable, type SpecOptions, skipNotices, tooFew, type WorkloadSpec } from "./spec.ts";
import { TRACE_COLUMNS, type TraceSource } from "./trace-source.ts";
import { DEFAULT_COUNT } from "./types.ts";

/** Mooncake's own comes first. Traces made in its image use the others. */
const BLOCK_SIZES = [512, 16, 32, 64, 128, 256, 1024];

/** A trace in order is read only as far as the run will go. */
async function* inOrder(file: TraceFile): AsyncGenerator<Arrival> {
  if (file.summary.isOrdered) return yield* readArrivals(file);
  const arrivals: Arrival[] = [];
  for await (const arrival of readArrivals(file)) arrivals.push(arrival);
  yield* arrivals.sort((a, b) => a.timeMs - b.timeMs);
}

function shared(numbers: number[]): Float64Array {
  const copy = new Float64Array(new SharedArrayBuffer(Float64Array.BYTES_PER_ELEMENT * numbers.length));
  copy.set(numbers);
  return copy;
}

async function loadRows(file: TraceFile, wanted: number, options: SpecOptions) {
  const { speed = 1, durationS = Infinity, maxTokens, onProgress } = options;
  const limits = resolveLengthLimits(file, options);
  const skipped = { ...file.skipped };
  const [rows, blocks]: [number[], number[]] = [[], []];
  const blockNumbers = new Map<unknown, number>();
  const progress = { label: "Reading the trace", total: Math.min(wanted, file.records), unit: "steps" } as const;
  let sizes = BLOCK_SIZES;
  let firstMs: number | undefined;
  let usable = 0;
  let isWhole = true;
  for await (const arrival of inOrder(file)) {
    const { timeMs, inputTokens, blockIds } = arrival;
    const outputTokens = maxTokens ?? arrival.outputTokens;
    const atMs = toMicrosecond((timeMs - (firstMs ?? timeMs)) / speed);
    if (usable === wanted || atMs > 1000 * durationS) {
      isWhole = false;
      break;
    }
    const fault = tooLong(limits, inputTokens, outputTokens);
    if (fault) {
      countSkip(skipped, fault);
      continue;
    }
    firstMs ??= timeMs;
    rows.push(atMs, inputTokens, outputTokens, blocks.length, blocks.length + blockIds.length);
    for (const id of blockIds) {
      if (!blockNumbers.has(id)) blockNumbers.set(id, blockNumbers.size);
      blocks.push(blockNumbers.get(id) as number);
    }
    // The last block may be partial, and may then have no id.
    if (blockIds.length > 0) sizes = sizes.filter((size) => Math.abs(inputTokens / size - blockIds.length) < 1);
    usable++;
    onProgress?.({ ...progress, done: usable, finished: false });
  }
  onProgress?.({ ...progress, done: usable, finished: true });
  return { rows: shared(rows), blocks: shared(blocks), blockCount: blockNumbers.size, sizes, usable, isWhole, skipped };
}

function viewAsInt32({ buffer }: Float64Array): Int32Array {
  return new Int32Array(buffer);
}

export async function buildReplaySpec(file: TraceFile, options: SpecOptions): Promise<WorkloadSpec> {
  const { remote, repeat, key, seed = 0 } = options;
  const wanted = options.count ?? (remote ? Infinity : DEFAULT_COUNT);
  const { rows, blocks, blockCount, sizes, usable, isWhole, skipped } = await loadRows(file, wanted, options);
  if (usable === 0) throw noneUsable(file.name, skipped);
  const goesRound = isWhole && options.count !== undefined && usable < wanted;
  if (goesRound && !repeat && wanted < Infinity && options.durationS === undefined) {
    throw tooFew(file.name, wanted, counted(usable, "usable record"));
  }
  const count = goesRound && repeat ? wanted : usable;
  const lastMs = rows.at(-TRACE_COLUMNS) as number;
  const source: TraceSource = {
    kind: "trace",
    rows,
    blocks,
    blockCount,
    blockTokens: sizes[0] ?? (BLOCK_SIZES[0] as number),
    // A pass follows the one before after the mean gap.
    lapMs: lastMs > 0 ? toMicrosecond((lastMs * usable) / (usable - 1)) : 1000 / (options.speed ?? 1),
    prose: await buildProse(options),
    key,
  };
  const notices = skipNotices(
    isWhole ? file.name : `${file.name} (lengths were checked only in the part replayed)`,
    skipped,
  );
  if (!file.summary.isOrdered)
    notices.push(`The rows of ${file.name} are out of order. They are replayed by their times.`);
  if (sizes.length === 0) notices.push("hash_ids do not match the input lengths. Each is taken for 512 tokens.");
  if (!isWhole && options.count === undefined) {
    notices.push(`Only the first ${grouped(usable)} requests of ${file.name} are replayed. Raise -n for more.`);
  }
  if (count === usable) {
    const hint = options.speed === undefined ? " --speed changes that." : "";
    notices.push(`The replay's last request is due after ${grouped(lastMs / 1000, 1)} s.${hint}`);
  }
  return {
    source,
    count,
    fingerprint: computeFingerprint([`trace ${count} ${seed}`, viewAsInt32(rows), viewAsInt32(blocks)]),
    sharesPrefixes: blockCount < blocks.length,
    skipped,
    notices,
  };
}
