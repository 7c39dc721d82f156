// Reads a dataset as a run would, to say which of its records are skipped.
import { InputError } from "../../errors.ts";
import type { DatasetFile } from "../datasets/file.ts";
import type { SkipCounts } from "../datasets/skips.ts";
import { skipsWithLengths } from "../workload/length-filter.ts";
import type { LengthLimits } from "../workload/types.ts";
import type { Monitor } from "./monitor.ts";
import { fetchTokenizer } from "./tokenizer.ts";

/** The length filter is applied only where lengths are known: in a trace, or with a `tokenizer`. */
export async function countSkippedRecords(
  file: DatasetFile,
  { tokenizer: model, maxPromptLen, maxTotalLen }: Partial<LengthLimits> & { tokenizer?: string },
  { onProgress, warn }: Monitor,
): Promise<SkipCounts> {
  const limits = { maxPromptLen, maxTotalLen };
  const isLimited = (maxPromptLen ?? maxTotalLen) !== undefined;
  if (file.kind === "trace") {
    if (model !== undefined) warn("--tokenizer has no effect on a trace, which states its lengths.");
    return isLimited ? skipsWithLengths(file, limits, onProgress) : file.skipped;
  }
  if (model === undefined) {
    if (isLimited) throw new InputError("--max-prompt-len and --max-total-len count tokens. Add --tokenizer MODEL.");
    return file.skipped;
  }
  const tokenizer = await fetchTokenizer(model, { onProgress, warn });
  try {
    return await skipsWithLengths(file, { ...limits, tokenizer }, onProgress);
  } finally {
    await tokenizer.close();
  }
}
