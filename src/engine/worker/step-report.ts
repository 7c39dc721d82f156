import type { SampledToken } from "../executor.ts";
import type { Outcome } from "../scheduler/request.ts";
import type { StepLogprobs } from "../types.ts";

interface Ending {
  id: number;
  outcome: Outcome;
  /** What the detokenizer had held back. */
  text: string;
  cachedTokens: number;
}

/** What one step produced, for all requests. The arrays are flat, since objects are slow to copy between threads. */
export interface StepReport {
  /** The requests that have left the queue, and when, on the clock of `processTimeMs`. */
  starts: { id: number; timeMs: number }[];
  /** These three have a row for each token. */
  ids: number[];
  tokenIds: number[];
  texts: string[];
  /** For each row that has them: the row, the token's log-probability, a count, and that many id and value pairs. */
  logprobs: number[];
  /** They follow the rows. */
  endings: Ending[];
}

/** The same on every thread, as `performance.now()` need not be. */
export const processTimeMs = () => Number(process.hrtime.bigint()) / 1e6;

export function emptyReport(): StepReport {
  return { starts: [], ids: [], tokenIds: [], texts: [], logprobs: [], endings: [] };
}

export function addToken(report: StepReport, id: number, { tokenId, logprobs }: SampledToken, text: string): void {
  if (logprobs) {
    report.logprobs.push(report.ids.length, logprobs.chosen, logprobs.top.length);
    for (const likely of logprobs.top) report.logprobs.push(likely.tokenId, likely.logprob);
  }
  report.ids.push(id);
  report.tokenIds.push(tokenId);
  report.texts.push(text);
}

export function forEachToken(
  report: StepReport,
  visit: (id: number, tokenId: number, text: string, logprobs: StepLogprobs | undefined) => void,
): void {
  let cursor = 0;
  const next = () => report.logprobs[cursor++] as number;
  for (const [row, id] of report.ids.entries()) {
    const tokenId = report.tokenIds[row] as number;
    let logprobs: StepLogprobs | undefined;
    if (report.logprobs[cursor] === row) {
      cursor++;
      const logprob = next();
      logprobs = {
        tokenId,
        logprob,
        top: Array.from({ length: next() }, () => ({ tokenId: next(), logprob: next() })),
      };
    }
    visit(id, tokenId, report.texts[row] as string, logprobs);
  }
}
