// Computes results again from saved records, and merges the shards of each run.
import type { RequestRecord } from "../record.ts";
import type { ReportOptions } from "../report/report.ts";
import { checkUnstreamedSlo } from "../report/slo.ts";
import { groupIntoRuns, surveyParts } from "../saved/parts.ts";
import type { RecordFile } from "../saved/record-file.ts";
import { groupRepeats, type RunGroup } from "../saved/run-groups.ts";
import type { RunDescription, RunResult } from "../saved/run-result.ts";
import { SavedRun } from "../saved/saved-run.ts";
import type { Monitor } from "./monitor.ts";
import type { JudgeOptions } from "./options.ts";

export interface SavedRunListener {
  beginSaved(runs: RunDescription[], groups: RunGroup[]): void;
  /** Records come in any order. `run` is an index into the runs of `beginSaved`. */
  record(record: RequestRecord, run: number): void;
}

function toOverrides({ slo, slowAfter, maxErrorRate }: Partial<JudgeOptions>): Partial<ReportOptions> {
  return {
    ...(slo && { slo }),
    ...(slowAfter !== undefined && { slowAfterMs: 1000 * slowAfter }),
    ...(maxErrorRate !== undefined && { maxErrorRate }),
  };
}

function overlap(runs: SavedRun[]): boolean {
  const endMs = ({ identity, parts }: SavedRun) => identity.originMs + Math.max(...parts.map((part) => part.lengthMs));
  return runs.some((run, at) => at > 0 && run.identity.originMs < endMs(runs[at - 1] as SavedRun));
}

/** Gives each run's result, the earliest first, and which are repeats. `options` override those that the runs had. */
export async function reportSavedRuns(
  files: RecordFile[],
  options: Partial<JudgeOptions>,
  monitor: Monitor,
  listener: SavedRunListener,
): Promise<{ results: RunResult[]; groups: RunGroup[] }> {
  const endCheck = monitor.beginWait("Checking the records");
  const parts = await surveyParts(files, monitor.warn);
  endCheck();
  const runs = groupIntoRuns(parts).map((each) => new SavedRun(each, toOverrides(options)));
  if (runs.some(({ identity }) => identity.streamed === false)) checkUnstreamedSlo(options.slo);
  const groups = groupRepeats(runs.map(({ setup }) => setup));
  if (groups.some((group) => overlap(group.runs.map((at) => runs[at] as SavedRun))))
    monitor.warn(
      "Some runs were made at the same time, but their rates are not added: only shards (--shard) are merged.",
    );
  for (const { message } of runs.flatMap(({ about }) => about.options.caveats ?? [])) monitor.warn(message);

  const runIndices = new Map(runs.flatMap((run, at) => run.parts.map((part) => [part.run.id, at])));
  listener.beginSaved(
    runs.map(({ about }) => about),
    groups,
  );
  const endTally = monitor.beginWait("Computing the metrics");
  for (const file of files) {
    for await (const saved of file.records()) {
      const at = runIndices.get(saved.run.id) as number;
      listener.record((runs[at] as SavedRun).add(saved), at);
    }
  }
  endTally();
  return { results: runs.map((run) => run.result()), groups };
}
