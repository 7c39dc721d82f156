import type { SampledToken } from "../executor.ts";
import { choiceIds, type Outcome, type RequestSpec, type TokenRole } from "../scheduler/request.ts";
import type { SchedulerListener } from "../scheduler/scheduler.ts";
import { Detokenizer } from "../text/detokenizer.ts";
import type { Vocabulary } from "../text/vocabulary.ts";
import type { StepLogprobs } from "../types.ts";

interface FinishedChoice {
  id: number;
  outcome: Outcome;
  /** The text that the detokenizer was still holding back. */
  text: string;
  cachedTokens: number;
}

/** What one step produced, for all requests. The arrays are flat, because objects are slow to copy between threads. */
export interface StepReport {
  /** The choices that were admitted, and when, by `processTimeMs`. */
  scheduled: { id: number; timeMs: number }[];
  /** For each prompt token that was scored: the request's id, the token's, and then as in `logprobs` after the row. */
  promptLogprobs: number[];
  /** These three arrays have a row for each token. */
  ids: number[];
  tokenIds: number[];
  texts: string[];
  /** For each row that has log-probabilities: the row, the token's own, a count, and that many pairs of id and value. */
  logprobs: number[];
  /** To be handled after the rows. */
  finished: FinishedChoice[];
}

/** A clock that is the same on every thread, which `performance.now()` need not be. */
export const processTimeMs = () => Number(process.hrtime.bigint()) / 1e6;

function createEmptyReport(): StepReport {
  return { scheduled: [], promptLogprobs: [], ids: [], tokenIds: [], texts: [], logprobs: [], finished: [] };
}

function writeLogprobs(values: number[], { chosen, top }: NonNullable<SampledToken["logprobs"]>): void {
  values.push(chosen, top.length);
  for (const { tokenId, logprob } of top) values.push(tokenId, logprob);
}

function readLogprobs(tokenId: number, next: () => number): StepLogprobs {
  const step: StepLogprobs = { tokenId, logprob: next(), top: [] };
  for (let count = next(); count > 0; count--) step.top.push({ tokenId: next(), logprob: next() });
  return step;
}

/** Detokenizes the scheduler's tokens, checks for stop strings, and builds the step's report. */
export class StepReporter implements SchedulerListener {
  readonly #vocabulary: Vocabulary | undefined;
  readonly #detokenizers = new Map<number, Detokenizer>();
  #report = createEmptyReport();

  constructor(vocabulary: Vocabulary | undefined) {
    this.#vocabulary = vocabulary;
  }

  /** Must be called before the request is added to the scheduler. */
  addRequest(request: RequestSpec & ConstructorParameters<typeof Detokenizer>[1]): void {
    if (!this.#vocabulary) return;
    for (const id of choiceIds(request)) this.#detokenizers.set(id, new Detokenizer(this.#vocabulary, request));
  }

  onStart(id: number): void {
    this.#report.scheduled.push({ id, timeMs: processTimeMs() });
  }

  onPromptToken(id: number, { tokenId, logprobs }: SampledToken): void {
    if (!logprobs) return;
    this.#report.promptLogprobs.push(id, tokenId);
    writeLogprobs(this.#report.promptLogprobs, logprobs);
  }

  onToken(id: number, { tokenId, logprobs }: SampledToken, role: TokenRole): boolean {
    const piece = role === "stop-token" ? undefined : this.#detokenizers.get(id)?.push(tokenId, role === "ordinary");
    const report = this.#report;
    if (logprobs) {
      report.logprobs.push(report.ids.length);
      writeLogprobs(report.logprobs, logprobs);
    }
    report.ids.push(id);
    report.tokenIds.push(tokenId);
    report.texts.push(piece?.text ?? "");
    return piece?.stopped ?? false;
  }

  wouldStop(id: number, output: Int32Array, tokenId: number): boolean {
    return this.#detokenizers.get(id)?.wouldStop(output, tokenId) ?? false;
  }

  onEnd(id: number, outcome: Outcome, cachedTokens: number): void {
    this.#report.finished.push({ id, outcome, text: this.#detokenizers.get(id)?.finish() ?? "", cachedTokens });
    this.#detokenizers.delete(id);
  }

  /** Returns what has happened since the last call, or undefined if nothing has. */
  takeReport(): StepReport | undefined {
    const report = this.#report;
    if (report.scheduled.length + report.promptLogprobs.length + report.ids.length + report.finished.length === 0)
      return undefined;
    this.#report = createEmptyReport();
    return report;
  }
}

/** Reads a report's rows, on the thread that receives it. */
export function forEachToken(
  report: StepReport,
  visit: (id: number, tokenId: number, text: string, logprobs: StepLogprobs | undefined) => void,
): void {
  let cursor = 0;
  const next = () => report.logprobs[cursor++] as number;
  for (let row = 0; row < report.ids.length; row++) {
    const tokenId = report.tokenIds[row] as number;
    let logprobs: StepLogprobs | undefined;
    if (report.logprobs[cursor] === row) {
      cursor++;
      logprobs = readLogprobs(tokenId, next);
    }
    visit(report.ids[row] as number, tokenId, report.texts[row] as string, logprobs);
  }
}

export function forEachPromptToken(
  { promptLogprobs }: StepReport,
  visit: (id: number, step: StepLogprobs) => void,
): void {
  let cursor = 0;
  const next = () => promptLogprobs[cursor++] as number;
  while (cursor < promptLogprobs.length) visit(next(), readLogprobs(next(), next));
}
