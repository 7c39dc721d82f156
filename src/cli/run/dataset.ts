import { type DatasetFile, indexFile, SHAREGPT } from "../../bench/datasets/file.ts";
import { isShape } from "../../bench/datasets/shape.ts";
import { describeSkips, type SkipCounts } from "../../bench/datasets/skips.ts";
import { grouped } from "../../bench/words.ts";
import { skipsWithLengths } from "../../bench/workload/length-filter.ts";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import type { DatasetCommandFlags } from "../dataset.ts";
import { EXIT } from "../exit.ts";
import { log } from "../log.ts";
import { tokenizerOf } from "../measure/tokenizer.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output/file.ts";
import { withProgress } from "../progress-display.ts";

const LABEL_WIDTH = 9;

async function skipsOf(
  file: DatasetFile,
  { tokenizer: model, maxPromptLen, maxTotalLen }: DatasetCommandFlags,
  onProgress: ProgressListener,
): Promise<SkipCounts> {
  const limits = { maxPromptLen, maxTotalLen };
  const isLimited = (maxPromptLen ?? maxTotalLen) !== undefined;
  if (file.kind === "trace") {
    if (model !== undefined) log.warn("--tokenizer has no effect on a trace, which states its lengths.");
    return isLimited ? skipsWithLengths(file, limits, onProgress) : file.skipped;
  }
  if (model === undefined) {
    if (isLimited) throw new InputError("--max-prompt-len and --max-total-len count tokens. Add --tokenizer MODEL.");
    return file.skipped;
  }
  const tokenizer = await tokenizerOf(model, onProgress);
  try {
    return await skipsWithLengths(file, { ...limits, tokenizer }, onProgress);
  } finally {
    await tokenizer.close();
  }
}

export async function runDataset(path: string, flags: DatasetCommandFlags): Promise<number> {
  if (isShape(path)) {
    throw new InputError(`${path} is a shape, with no file to read. Give it to "llmbench throughput" or "stress".`);
  }
  const json = optionalOutput("--json", flags.json);
  OutputFile.checkDistinct([json], { "the dataset": path });

  return withProgress(async (display) => {
    const file = await indexFile(path, display.update, flags);
    for (const note of file.source.notes) log.warn(note);
    const skipped = await skipsOf(file, flags, display.update);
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
