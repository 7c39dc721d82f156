import type { SkipCounts } from "./skips.ts";
import type { PlacedRecord, RecordSource } from "./source.ts";

/** A file that has been checked from end to end. Its content stays on disk until a workload needs it. */
export interface CheckedFile {
  name: string;
  source: RecordSource;
  layout: string;
  records: number;
  skipped: SkipCounts;
}

/** Takes a file's records one by one, and then says what the file is. */
export interface FileIndexer<File> {
  add(record: PlacedRecord): void;
  finish(file: Pick<CheckedFile, "name" | "source" | "records">): File;
}
