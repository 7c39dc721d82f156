import { type DatasetFile, indexFile } from "../../bench/datasets/file.ts";
import { isShape } from "../../bench/datasets/shape.ts";
import { describeSkips, type SkipCounts } from "../../bench/datasets/skips.ts";
import { grouped } from "../../bench/words.ts";
import { skipsWithLengths } from "../../bench/workload/length-filter.ts";
import { DEFAULT_LIMITS } from "../../bench/workload/types.ts";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import type { DatasetCommandFlags } from "../dataset.ts";
import { EXIT } from "../exit.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output-file.ts";
import { withProgress } from "../progress-display.ts";
import { tokenizerOf } from "./tokenizer.ts";

async function skipsOf(
  file: DatasetFile,
  flags: DatasetCommandFlags,
  onProgress: ProgressListener,
): Promise<SkipCounts> {
  if (flags.tokenizer === undefined) return file.skipped;
  const tokenizer = await tokenizerOf(flags.tokenizer, onProgress);
  try {
    return await skipsWithLengths(file, { ...DEFAULT_LIMITS, ...flags }, tokenizer, onProgress);
  } finally {
    await tokenizer.close();
  }
}

export async function runDataset(path: string, flags: DatasetCommandFlags): Promise<number> {
  if (isShape(path))
    throw new InputError(`${path} is a shape, with no file to read. Give it to "llmbench throughput".`);
  if (flags.tokenizer === undefined && (flags.maxPromptLen ?? flags.maxTotalLen) !== undefined) {
    throw new InputError("--max-prompt-len and --max-total-len count tokens. Add --tokenizer MODEL.");
  }
  const json = optionalOutput("--json", flags.json);
  OutputFile.checkDistinct([json], { "the dataset": path });

  return withProgress(async (display) => {
    const file = await indexFile(path, display.update);
    const skipped = await skipsOf(file, flags, display.update);
    const { records } = file;
    const usable = Object.values(skipped).reduce((left, count) => left - count, records);
    json?.replace(jsonText({ records, usable, skipped }));
    const lines = [
      `Format   ShareGPT, as ${file.format}`,
      `Records  ${grouped(records)}`,
      `Usable   ${grouped(usable)}${flags.tokenizer === undefined ? " (before the length filter, which needs --tokenizer)" : ""}`,
      `Skipped  ${grouped(records - usable)}`,
      ...describeSkips(skipped),
    ];
    readerStream([json]).write(`${lines.join("\n")}\n`);
    return EXIT.done;
  });
}
