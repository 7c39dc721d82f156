import { type DatasetFile, indexFile, readArrivals, readConversations, SHAREGPT } from "../../bench/datasets/file.ts";
import { isShape } from "../../bench/datasets/shape.ts";
import { describeSkips, type SkipCounts } from "../../bench/datasets/skips.ts";
import { grouped } from "../../bench/words.ts";
import { skipsWithLengths } from "../../bench/workload/length-filter.ts";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import type { DatasetCommandFlags } from "../dataset.ts";
import { EXIT } from "../exit.ts";
import { log } from "../log.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output-file.ts";
import { withProgress } from "../progress-display.ts";
import { tokenizerOf } from "./tokenizer.ts";

const PREVIEW_CHARACTERS = 80;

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

/** Enough of the first request to see that the right field was read. */
async function previewOf(file: DatasetFile): Promise<string[]> {
  if (file.kind === "trace") {
    for await (const { inputTokens, outputTokens } of readArrivals(file)) {
      return [`First    ${grouped(inputTokens)} tokens in, ${grouped(outputTokens)} out`];
    }
    return [];
  }
  for await (const { turns } of readConversations(file, file.prompts)) {
    const { prompt } = turns[0];
    const start = Array.from(prompt.slice(0, 2 * PREVIEW_CHARACTERS))
      .slice(0, PREVIEW_CHARACTERS)
      .join("");
    return [`First    ${JSON.stringify(start)}${start.length < prompt.length ? "..." : ""}`];
  }
  return [];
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
      ...(await previewOf(file)),
    ];
    readerStream([json]).write(`${lines.join("\n")}\n`);
    return EXIT.done;
  });
}
