// Reads a dataset as a run would, to say which of its records are skipped and what its first request is.
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { API_FORMS, type Api } from "../apis.ts";
import { type DatasetFile, readArrivals, type TraceFile } from "../datasets/file.ts";
import { type PromptFile, readConversations } from "../datasets/prompt-file.ts";
import { countSkip, type SkipCounts } from "../datasets/skips.ts";
import { showRequest } from "../targets/apis/body.ts";
import { buildLengthFilter, tooLong } from "../workload/length-filter.ts";
import { measureConversation } from "../workload/measure.ts";
import { chooseMeasureOptions } from "../workload/sampled.ts";
import type { LengthLimits, WorkloadOptions } from "../workload/types.ts";
import { buildWorkload } from "../workload/workload.ts";
import type { Monitor } from "./monitor.ts";
import { fetchTokenizer } from "./tokenizer.ts";

export interface InspectOptions extends Partial<LengthLimits> {
  tokenizer?: string;
  maxTokens?: number;
}

export interface Inspection {
  skipped: SkipCounts;
  /** That of the first usable record, without cache busting. A trace has none to show. */
  request?: ReturnType<typeof showRequest>;
}

async function filterTrace(file: TraceFile, options: WorkloadOptions): Promise<SkipCounts> {
  const skipped = { ...file.skipped };
  const filter = buildLengthFilter(file, options);
  for await (const { inputTokens, outputTokens } of readArrivals(file)) {
    const fault = tooLong(filter, inputTokens, outputTokens);
    if (fault) countSkip(skipped, fault);
  }
  return skipped;
}

/** It measures every record. */
async function filterPrompts(file: PromptFile, given: WorkloadOptions, onProgress: ProgressListener) {
  const skipped = { ...file.skipped };
  const options = chooseMeasureOptions(file, given);
  const filter = buildLengthFilter(file, options);
  const total = file.prompts.length;
  let done = 0;
  for await (const rows of readConversations(file, file.prompts)) {
    const measured = await measureConversation(rows, filter, options);
    if (typeof measured === "string") for (const _ of rows) countSkip(skipped, measured);
    onProgress({ label: "Tokenizing", done: ++done, total, unit: "steps", finished: done === total });
  }
  return skipped;
}

async function showFirstRequest(file: PromptFile, skipped: SkipCounts, options: WorkloadOptions): Promise<Inspection> {
  if (Object.values(skipped).reduce((sum, count) => sum + count, 0) === file.records) return { skipped };
  const workload = await buildWorkload(file, { ...options, count: 1, shuffle: false });
  return { skipped, request: showRequest(workload.requestAt(0)) };
}

/** The length filter is applied only where lengths are known: in a trace, or with a `tokenizer`. */
export async function inspectDataset(
  file: DatasetFile,
  { tokenizer: model, maxPromptLen, maxTotalLen, maxTokens }: InspectOptions,
  { onProgress, warn }: Monitor,
): Promise<Inspection> {
  const limits = { maxPromptLen, maxTotalLen };
  const isLimited = (maxPromptLen ?? maxTotalLen) !== undefined;
  if (file.kind === "trace") {
    if (model !== undefined) warn("--tokenizer has no effect on a trace, which states its lengths.");
    return { skipped: isLimited ? await filterTrace(file, limits) : file.skipped };
  }
  const api: Api = file.summary.apis.size === 1 ? ([...file.summary.apis][0] as Api) : "chat";
  const target = { api, form: API_FORMS[api], maxTokens };
  if (model === undefined) {
    if (isLimited) throw new InputError("--max-prompt-len and --max-total-len count tokens. Add --tokenizer MODEL.");
    return showFirstRequest(file, file.skipped, { ...target, maxPromptLen: Infinity, maxTotalLen: Infinity });
  }
  const tokenizer = await fetchTokenizer(model, { onProgress, warn });
  try {
    const options = { ...target, ...limits, tokenizer };
    return await showFirstRequest(file, await filterPrompts(file, options, onProgress), options);
  } finally {
    await tokenizer.close();
  }
}
