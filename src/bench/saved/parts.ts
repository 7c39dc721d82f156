import { isDeepStrictEqual } from "node:util";
import { InputError } from "../../errors.ts";
import type { RunIdentity } from "../record.ts";
import { listed } from "../words.ts";
import type { RecordFile } from "./record-file.ts";
import type { RunDescription, SavedRecord } from "./run-result.ts";

/** What the files hold of one process's run: a whole run, or one shard of it. */
export interface Part extends Pick<SavedRecord, "opening" | "closing"> {
  run: RunIdentity;
  /** Where it was first seen. */
  file: string;
  records: number;
  lengthMs: number;
}

/** The opening is lost when the start of the file is, and the closing when the run is cut off. */
export function findSettings({ opening, closing }: Part): RunDescription["settings"] | undefined {
  return opening?.settings ?? (closing?.context.settings as RunDescription["settings"] | undefined);
}

export async function surveyParts(files: RecordFile[], warn: (message: string) => void): Promise<Part[]> {
  const parts = new Map<string, Part & { seen: Set<string> }>();
  for (const file of files) {
    const warnings = await file.survey(({ run, index, agent, turn, sentMs, endMs, opening, closing }) => {
      const fresh = () => ({ run, file: file.name, records: 0, lengthMs: 0 });
      const part = parts.get(run.id) ?? { ...fresh(), seen: new Set<string>() };
      parts.set(run.id, part);
      if (part.seen.add(`${index} ${agent} ${turn} ${sentMs}`).size === part.records) return false;
      part.records++;
      part.lengthMs = Math.max(part.lengthMs, endMs);
      part.opening ??= opening;
      part.closing ??= closing;
      return true;
    });
    warnings.forEach(warn);
  }
  return [...parts.values()].map(({ seen, ...part }) => part).sort((a, b) => a.run.originMs - b.run.originMs);
}

function groupParts(parts: Part[], keyOf: (run: RunIdentity) => unknown): Part[][] {
  const groups = new Map<unknown, Part[]>();
  for (const part of parts) groups.set(keyOf(part.run), [...(groups.get(keyOf(part.run)) ?? []), part]);
  return [...groups.values()];
}

function byShard(parts: Part[]): Part[][] {
  return groupParts(parts, ({ shard }) => shard?.index);
}

function repeatedShard(attempts: Part[]): InputError {
  const { index, count } = attempts[0]?.run.shard ?? {};
  const each = attempts.map(({ file, run }) => `${file}, from ${new Date(run.originMs).toISOString()}`);
  return new InputError(
    `Shard ${index}/${count} is here more than once, as after a retry:\n  ${each.join("\n  ")}\n` +
      "Give only the one that ran with the other shards.",
  );
}

/** The merged run takes its first shard's description, which must be true of the others. */
function checkShardsMatch(parts: Part[]): void {
  const [first] = parts as [Part];
  const { load, durationMs, concurrency } = first.run;
  for (const { run, file } of parts) {
    const flags = [
      // Shares of one concurrency differ by a client at most.
      Math.abs(run.concurrency - concurrency) > 1 && "--concurrency",
      !isDeepStrictEqual(run.load, load) && "rate or stagger",
      run.durationMs !== durationMs && "--duration",
    ].filter((flag) => flag !== false);
    if (flags.length === 0) continue;
    throw new InputError(
      `Shard ${run.shard?.index} (${file}) ran with another ${listed(flags)} than shard ${first.run.shard?.index} ` +
        `(${first.file}). Give the shards of one run, made with the same flags, or report each alone.`,
    );
  }
}

/** Shards of one workload are one run, or one for each start time, or one for each of `--runs`. */
function runsOfShards(parts: Part[]): Part[][] {
  const shards = byShard(parts);
  const repeated = shards.find((attempts) => attempts.length > 1);
  if (!repeated) return [parts];
  const starts = groupParts(parts, ({ startAtMs }) => startAtMs);
  if (starts.length > 1) return starts.flatMap(runsOfShards);
  const isInTurns = shards.every((attempts) => attempts.every(({ file }) => file === attempts[0]?.file));
  if (!isInTurns || parts[0]?.run.startAtMs !== undefined) throw repeatedShard(repeated);
  const turns = Math.max(...shards.map((attempts) => attempts.length));
  return Array.from({ length: turns }, (_, turn) => shards.flatMap((attempts) => attempts[turn] ?? []));
}

/** Shards that loaded different servers are not one run. One that has lost its settings can only be told by its workload. */
function splitByServer(parts: Part[]): Part[][] {
  const serverOf = (part: Part) => {
    const settings = findSettings(part);
    return settings && JSON.stringify([settings.url, settings.model]);
  };
  const servers = [...new Set(parts.map(serverOf))];
  if (servers.filter(Boolean).length < 2) return [parts];
  return servers.map((server) => parts.filter((part) => serverOf(part) === server));
}

/** The parts of each run, by shard; the earliest run first. */
export function groupIntoRuns(parts: Part[]): Part[][] {
  const startOf = (run: Part[]) => Math.min(...run.map((part) => part.run.originMs));
  const runs = groupParts(parts, ({ shard, workload, id }) => JSON.stringify(shard ? [workload, shard.count] : id))
    .flatMap(splitByServer)
    .flatMap(runsOfShards)
    .map((run) => run.sort((a, b) => (a.run.shard?.index ?? 0) - (b.run.shard?.index ?? 0)))
    .sort((a, b) => startOf(a) - startOf(b));
  runs.forEach(checkShardsMatch);
  return runs;
}
