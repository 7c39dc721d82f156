// Computes results again from saved records, and merges the shards of each run.
import type { RequestRecord } from "../record.ts";
import type { ReportOptions } from "../report/report.ts";
import { checkUnstreamedSlo } from "../report/slo.ts";
import { groupIntoRuns, surveyParts } from "../saved/parts.ts";
import type { RecordFile } from "../saved/record-file.ts";
import { groupRepeats, type RunGroup } from "../saved/run-groups.ts";
import type { RunDescription, RunResult } from "../saved/run-result.ts";
import { SavedRun } from "../saved/saved-run.ts";
import { listMisses } from "../sweep/point.ts";
import { QueueGrowth } from "../sweep/queue-growth.ts";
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

interface SavedRuns {
  /** The earliest first. */
  results: RunResult[];
  /** Which are repeats. */
  groups: RunGroup[];
  /** Why a run's rate can't be sustained, whatever its latencies were. `run` is an index into `results`. */
  listQueueMisses(run: number): string[];
}

/** `options` override those that the runs had. */
export async function reportSavedRuns(
  files: RecordFile[],
  options: Partial<JudgeOptions>,
  monitor: Monitor,
  listener?: SavedRunListener,
): Promise<SavedRuns> {
  const endCheck = monitor.beginWait("Checking the records");
  const parts = await surveyParts(files, monitor.warn).finally(endCheck);
  const runs = groupIntoRuns(parts).map((each) => new SavedRun(each, toOverrides(options)));
  if (runs.some(({ identity }) => identity.streamed === false)) checkUnstreamedSlo(options.slo);
  const groups = groupRepeats(runs.map(({ setup }) => setup));
  if (groups.some((group) => overlap(group.runs.map((at) => runs[at] as SavedRun))))
    monitor.warn(
      "Some runs were made at the same time, but their rates are not added: only shards (--shard) are merged.",
    );
  for (const { message } of runs.flatMap(({ about }) => about.options.caveats ?? [])) monitor.warn(message);

  const runIndices = new Map(runs.flatMap((run, at) => run.parts.map((part) => [part.run.id, at])));
  listener?.beginSaved(
    runs.map(({ about }) => about),
    groups,
  );
  const queues = runs.map(({ identity: { load } }) =>
    load.kind === "rate" && load.rampToPerS === undefined ? new QueueGrowth() : undefined,
  );
  const endComputing = monitor.beginWait("Computing the metrics");
  for (const file of files) {
    for await (const saved of file.records()) {
      const at = runIndices.get(saved.run.id) as number;
      const record = (runs[at] as SavedRun).add(saved);
      queues[at]?.add(record);
      listener?.record(record, at);
    }
  }
  endComputing();
  const results = runs.map((run) => run.result());
  function listQueueMisses(run: number): string[] {
    const { report } = results[run] as RunResult;
    return report.verdict === "invalid" ? [] : listMisses(report, null, queues[run]);
  }
  return { results, groups, listQueueMisses };
}
