import { indexFile, SHAREGPT } from "../../bench/datasets/file.ts";
import { describeSkips } from "../../bench/datasets/skips.ts";
import { isSyntheticDataset } from "../../bench/datasets/synthetic.ts";
import { countSkippedRecords } from "../../bench/run/dataset.ts";
import { grouped } from "../../bench/words.ts";
import type { LengthLimits } from "../../bench/workload/types.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { log } from "../log.ts";
import { withMonitor } from "../monitor.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output/file.ts";

export interface DatasetCommandFlags extends Partial<LengthLimits> {
  column?: string;
  tokenizer?: string;
  json?: string;
}

const LABEL_WIDTH = 9;

export async function runDataset(path: string, flags: DatasetCommandFlags): Promise<number> {
  if (isSyntheticDataset(path)) {
    throw new InputError(
      `${path} is a synthetic dataset, with no file to read. Give it to "llmbench throughput" or "stress".`,
    );
  }
  const json = optionalOutput("--json", flags.json);
  OutputFile.checkDistinct([json], { "the dataset": path });

  return withMonitor(async (monitor) => {
    const file = await indexFile(path, monitor.onProgress, flags);
    for (const note of file.source.notes) log.warn(note);
    const skipped = await countSkippedRecords(file, flags, monitor);
    const { records } = file;
    const usable = Object.values(skipped).reduce((left, count) => left - count, records);
    json?.replace(jsonText({ records, usable, skipped }));
    const isUnfiltered = file.layout === SHAREGPT && flags.tokenizer === undefined;
    const lines = [
      `Format   ${file.layout}, as ${file.source.format}`,
      `Records  ${grouped(records)}`,
      `Usable   ${grouped(usable)}${isUnfiltered ? " (before the length filter, which needs --tokenizer)" : ""}`,
      `Skipped  ${grouped(records - usable)}`,
      ...describeSkips(skipped),
      ...file.summary.rows().map(([label, text]) => label.padEnd(LABEL_WIDTH) + text),
    ];
    readerStream([json]).write(`${lines.join("\n")}\n`);
    return EXIT.done;
  });
}
