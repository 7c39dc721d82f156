// The runs in saved JSON of any kind, joined with those that were computed from records.

import { z } from "zod";
import { InputError } from "../../errors.ts";
import { withoutNulls } from "../../json.ts";
import { parseRun } from "../compare/runs.ts";
import type { Comparison } from "../compare/types.ts";
import { readSavedJson } from "../saved/files.ts";
import type { JsonResult } from "../saved/run-result.ts";
import { PERCENTILES, type SloTarget, type Sweep } from "../sweep/types.ts";
import type { Overview, OverviewRun } from "./types.ts";

/** One file of `--json`. `saved` is its content, by its kind. */
export type SavedFile = { path: string; runs: OverviewRun[] } & (
  | { kind: "result"; saved: JsonResult }
  | { kind: "sweep"; saved: Sweep }
  | { kind: "comparison"; saved: Comparison }
  | { kind: "side-by-side"; saved: Overview }
);

const anyObject = z.object({});
const slo = z.partialRecord(z.enum(["ttftMs", "tpotMs", "e2eMs"]), z.number().positive());
const objective = z.object({ slo, percentile: z.enum(PERCENTILES) }).nullable();
const side = z.object({ name: z.string() });
const comparison = z.object({ baseline: side.nullable(), candidate: side, decision: z.string(), summary: z.string() });
const name = z.string().optional();
const size = z.number().positive().optional();
const misses = z.array(z.string());
const given = z.object({
  server: name,
  commandHash: name,
  workload: name,
  load: name,
  pricePerHour: size,
  gpus: size,
  misses: misses.optional(),
});

/** What is read of each kind of file, and of a run beyond what a comparison reads. */
const SHAPES = {
  run: z.object({
    run: z.object({ workload: z.string(), concurrency: z.number(), load: z.object({ kind: z.string() }) }),
    tokenSources: z.object({ output: anyObject }),
    goodput: z.object({ slo }).nullable(),
    gpu: z.object({ count: z.number().positive() }).optional(),
    shards: z.array(z.object({ id: z.string() })).optional(),
  }),
  result: z.object({ runs: z.array(anyObject).min(1).optional() }),
  sweep: z.object({
    objective,
    summary: z.string(),
    points: z.array(z.object({ load: z.number(), misses, result: anyObject })),
  }),
  comparison,
  "side-by-side": z.object({
    title: name,
    objective: objective.optional(),
    runs: z.array(z.object({ given: given.optional() })),
    failures: z
      .array(z.object({ server: z.string(), workload: z.string(), load: z.string(), reason: z.string() }))
      .optional(),
    comparisons: z.array(comparison).optional(),
  }),
};

function checkShape(value: unknown, kind: keyof typeof SHAPES, source: string): void {
  const [issue] = SHAPES[kind].safeParse(value).error?.issues ?? [];
  if (issue)
    throw new InputError(
      `${source} lacks part of a ${kind} ("${issue.path.join(".")}"). Give the file as --json saved it.`,
    );
}

/** A sweep's points carry what its search learnt: that a queue built, or that a load above the answer did not hold. */
function listSweepRuns(sweep: Sweep): OverviewRun[] {
  const pricePerHour = sweep.deployment?.pricePerHour ?? undefined;
  return sweep.points.map(({ load, meets, misses, counts, result }) => ({
    result: result as JsonResult,
    pricePerHour,
    misses: counts?.overloaded ? ["a queue builds"] : misses.filter((miss) => miss.startsWith("a queue")),
    aboveCapacityUnder: (meets && load > (sweep.best ?? 0) && sweep.objective) || undefined,
  }));
}

function listRuns(file: SavedFile): OverviewRun[] {
  if (file.kind === "comparison") return [];
  if (file.kind === "sweep") return listSweepRuns(file.saved);
  const { runs = [file.saved as JsonResult] } = file.saved as Partial<Overview>;
  return runs.map(({ given, ...result }: Overview["runs"][number]) => ({ ...given, result }));
}

export function readSavedFile(path: string): SavedFile {
  const saved = readSavedJson(path);
  const { kind = "result" } = saved;
  if (!Object.hasOwn(SHAPES, kind) || kind === "run")
    throw new InputError(`${path} is a saved ${JSON.stringify(kind)}, which report does not read.`);
  const file = { path, kind, saved } as SavedFile;
  checkShape(saved, file.kind, path);
  const runs = listRuns(file);
  for (const [at, { result }] of runs.entries()) {
    const source = runs.length > 1 ? `run ${at + 1} of ${path}` : path;
    parseRun(result, source);
    checkShape(result, "run", source);
  }
  return { ...file, runs };
}

export function listObjectives(files: SavedFile[]): SloTarget[] {
  return files.flatMap(({ kind, saved }) => ((kind === "sweep" || kind === "side-by-side") && saved.objective) || []);
}

function listIds({ run, shards = [run] }: JsonResult): string[] {
  return shards.map(({ id }) => id);
}

/**
 * Each run once: those from records first, then the rest in order. Of two copies, the one with more requests is kept,
 * which is the merged run and not its shard, or the result and not records that were cut off. Records win a tie.
 */
export function joinRuns(fromRecords: OverviewRun[], files: SavedFile[]): OverviewRun[] {
  const all = [...fromRecords, ...files.flatMap(({ runs }) => runs)];
  const byId = new Map<string, OverviewRun>();
  const kept = new Map<OverviewRun, OverviewRun>();
  for (const run of all.toSorted((a, b) => b.result.requests.sent - a.result.requests.sent)) {
    const ids = listIds(run.result);
    const known = ids.map((id) => byId.get(id)).find(Boolean);
    const { result: _, ...given } = run;
    const own = known ?? { ...run };
    if (known) Object.assign(known, withoutNulls(given));
    else kept.set(run, own);
    for (const id of ids) byId.set(id, own);
  }
  return all.flatMap((run) => kept.get(run) ?? []);
}
