import type { ProgressListener } from "../../progress.ts";
import { type Conversation, DEFAULT_OUTPUT_TOKENS, type Turn } from "../datasets/conversation.ts";
import { type DatasetFile, readArrivals, readConversations, SHAREGPT } from "../datasets/file.ts";
import { countSkip, type SkipCounts, type SkipReason } from "../datasets/skips.ts";
import { tokensIn } from "./alphabet.ts";
import { TURN_BREAK } from "./plan.ts";
import type { TurnSpec } from "./turn-spec.ts";
import { DEFAULT_LIMITS, type LengthLimits, type WorkloadOptions } from "./types.ts";

export interface LengthFilter extends LengthLimits {
  minTokens: number;
}

const SHAREGPT_MIN_TOKENS = 4;

/** Only ShareGPT is filtered unasked, as other tools filter it. Any file is held to the context length. */
export function resolveLengthLimits(
  file: DatasetFile,
  options: Pick<WorkloadOptions, keyof LengthLimits | "sessionLen">,
): LengthLimits {
  const defaults = file.layout === SHAREGPT ? DEFAULT_LIMITS : { maxPromptLen: Infinity, maxTotalLen: Infinity };
  return {
    maxPromptLen: options.maxPromptLen ?? defaults.maxPromptLen,
    maxTotalLen: Math.min(options.maxTotalLen ?? defaults.maxTotalLen, options.sessionLen ?? Infinity),
  };
}

export function buildLengthFilter(file: DatasetFile, options: WorkloadOptions): LengthFilter {
  // An estimate can't tell three tokens from four.
  const minTokens = file.layout === SHAREGPT && options.tokenizer ? SHAREGPT_MIN_TOKENS : 0;
  return { ...resolveLengthLimits(file, options), minTokens };
}

export function tooLong(limits: LengthLimits, inputTokens: number, outputTokens: number): SkipReason | undefined {
  if (inputTokens > limits.maxPromptLen) return "prompt-too-long";
  return inputTokens + outputTokens > limits.maxTotalLen ? "total-too-long" : undefined;
}

/** Four characters of English make about one token, and so does one of Chinese, which takes three bytes. */
function estimatedTokens(text: string): number {
  return Math.ceil(text.length / 4 + ((Buffer.byteLength(text) - text.length) * 3) / 8);
}

async function countAnswerTokens({ answer, outputTokens }: Turn, { tokenizer }: WorkloadOptions): Promise<number> {
  if (outputTokens !== undefined || answer === undefined) return outputTokens ?? DEFAULT_OUTPUT_TOKENS;
  return tokenizer ? Math.max(1, await tokensIn(tokenizer, answer)) : estimatedTokens(answer);
}

/** A conversation in the form asked for, with its lengths. Later turns are kept as far as they fit. */
export async function measureConversation(
  { history, turns }: Conversation,
  filter: LengthFilter,
  options: WorkloadOptions,
): Promise<TurnSpec[] | SkipReason> {
  const { tokenizer, form = "ids", maxTokens } = options;
  const turnSpecs: TurnSpec[] = [];
  let room = filter.maxTotalLen;
  for (const turn of turns.slice(0, options.turns ?? 1)) {
    const isFirst = turnSpecs.length === 0;
    const text = [...(isFirst ? history.map(({ content }) => content) : []), turn.prompt].join(TURN_BREAK);
    const lead = !isFirst && form === "ids" ? TURN_BREAK : "";
    const ids = await tokenizer?.encode(lead + text, { addSpecialTokens: isFirst });
    const inputTokens = ids?.length ?? turn.promptTokens ?? estimatedTokens(text);
    if (isFirst && inputTokens < filter.minTokens) return "prompt-too-short";
    // The answer of a prompt that is too long is not worth tokenizing.
    const outputTokens =
      inputTokens > filter.maxPromptLen ? 0 : (maxTokens ?? (await countAnswerTokens(turn, options)));
    const isBrief = isFirst && maxTokens === undefined && outputTokens > 0 && outputTokens < filter.minTokens;
    const fault = isBrief ? "answer-too-short" : tooLong({ ...filter, maxTotalLen: room }, inputTokens, outputTokens);
    if (fault) return isFirst ? fault : turnSpecs;
    room -= inputTokens + outputTokens;
    const content = { ids: ids as Int32Array, text, messages: turn.prompt, inputs: text }[form];
    turnSpecs.push({ content, inputTokens, outputTokens, ...(isFirst && form === "messages" && { history }) });
  }
  return turnSpecs;
}

/** The file's skipped records, with those that the length filter drops. It measures every record. */
export async function skipsWithLengths(
  file: DatasetFile,
  options: WorkloadOptions,
  onProgress: ProgressListener,
): Promise<SkipCounts> {
  const skipped = { ...file.skipped };
  const filter = buildLengthFilter(file, options);
  if (file.kind === "trace") {
    for await (const { inputTokens, outputTokens } of readArrivals(file)) {
      const fault = tooLong(filter, inputTokens, outputTokens);
      if (fault) countSkip(skipped, fault);
    }
    return skipped;
  }
  const total = file.prompts.length;
  let done = 0;
  for await (const conversation of readConversations(file, file.prompts)) {
    const turnSpecs = await measureConversation(conversation, filter, options);
    if (typeof turnSpecs === "string") countSkip(skipped, turnSpecs);
    onProgress({ label: "Tokenizing", done: ++done, total, unit: "steps", finished: done === total });
  }
  return skipped;
}
