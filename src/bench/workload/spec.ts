import { createHash } from "node:crypto";
import { InputError } from "../../errors.ts";
import type { DatasetFile } from "../datasets/file.ts";
import { SHAREGPT } from "../datasets/sharegpt.ts";
import { describeSkips, type SkipCounts, type SkipReason } from "../datasets/skips.ts";
import { counted, grouped } from "../words.ts";
import type { Source } from "./sources.ts";
import type { WorkloadFacts, WorkloadOptions, WorkloadUses } from "./types.ts";

/** A workload as one kind of dataset specifies it. `buildWorkload` derives the remaining facts. */
export interface WorkloadSpec extends Pick<WorkloadFacts, "count" | "fingerprint" | "notices"> {
  source: Source;
  /** Default: 0. */
  laterTurns?: number;
  repeatedPrompts?: number;
  sharesPrefixes?: boolean;
  skipped?: SkipCounts;
  changes?: string[];
  /** Default: true only of a trace. */
  timed?: boolean;
  /** Default: only the user's text. */
  uses?: WorkloadUses;
}

export interface SpecOptions extends WorkloadOptions {
  /** Seeds the synthetic tokens. For a server it is new in each run, so that prompts miss the prefix cache. */
  key: number;
}

export function tooFew(name: string, wanted: number, available: string): InputError {
  return new InputError(
    `-n asks for ${grouped(wanted)} prompts, but ${name} has ${available}. Lower -n, or add --repeat to use them again.`,
  );
}

export function noneUsable(name: string, skipped: SkipCounts): InputError {
  return new InputError([`${name} has no usable record. Skipped:`, ...describeSkips(skipped)].join("\n"));
}

export function skipNotices(where: string, skipped: SkipCounts): string[] {
  const skips = describeSkips(skipped);
  return skips.length > 0 ? [[`Skipped in ${where}:`, ...skips].join("\n")] : [];
}

/** Whether only the target limits lengths, and not the user or ShareGPT's usual filter. */
export function isUnfiltered({ layout }: DatasetFile, { maxPromptLen, maxTotalLen }: WorkloadOptions): boolean {
  return layout !== SHAREGPT && (maxPromptLen ?? maxTotalLen) === undefined;
}

/** The skips that leave out real traffic. Other skips are of records that are no requests, or that were filtered. */
export function listLostTraffic(file: DatasetFile, skipped: SkipCounts, options: WorkloadOptions): string[] {
  const causes: [SkipReason, string | false][] = [
    ["other-route", "for a route that llmbench does not measure."],
    ["not-text", file.layout !== SHAREGPT && "with a prompt that llmbench can't read."],
    ["total-too-long", isUnfiltered(file, options) && "over the context length. To filter them, set --max-total-len."],
  ];
  return causes.flatMap(([reason, cause]) => {
    const count = skipped[reason];
    return count && cause ? `The run left out ${counted(count, "record")} ${cause}` : [];
  });
}

export function computeFingerprint(parts: Iterable<string | Int32Array>): string {
  const hash = createHash("sha256");
  for (const part of parts) hash.update(`${part.length}:`).update(part);
  return hash.digest("hex").slice(0, 16);
}
