import type { SampledToken } from "../executor.ts";
import { choiceIds, type Outcome, type TokenRole } from "../scheduler/request.ts";
import type { SchedulerListener } from "../scheduler/scheduler.ts";
import { Detokenizer } from "../text/detokenizer.ts";
import type { Vocabulary } from "../text/vocabulary.ts";
import type { Submission } from "./messages.ts";
import { addToken, emptyReport, processTimeMs, type StepReport } from "./step-report.ts";

/** Turns the scheduler's tokens into text, watches for stop strings, and gathers the step's report. */
export class Reporter implements SchedulerListener {
  readonly #vocabulary: Vocabulary | undefined;
  readonly #detokenizers = new Map<number, Detokenizer>();
  #report = emptyReport();

  constructor(vocabulary: Vocabulary | undefined) {
    this.#vocabulary = vocabulary;
  }

  /** Comes before the scheduler hears of the request. */
  open(submission: Submission): void {
    if (!this.#vocabulary) return;
    for (const id of choiceIds(submission)) this.#detokenizers.set(id, new Detokenizer(this.#vocabulary, submission));
  }

  onStart(id: number): void {
    this.#report.starts.push({ id, timeMs: processTimeMs() });
  }

  onToken(id: number, token: SampledToken, role: TokenRole): boolean {
    const piece =
      role === "stop-token" ? undefined : this.#detokenizers.get(id)?.push(token.tokenId, role === "ordinary");
    addToken(this.#report, id, token, piece?.text ?? "");
    return piece?.stopped ?? false;
  }

  wouldStop(id: number, output: Int32Array, tokenId: number): boolean {
    return this.#detokenizers.get(id)?.wouldStop(output, tokenId) ?? false;
  }

  onEnd(id: number, outcome: Outcome, cachedTokens: number): void {
    this.#report.endings.push({ id, outcome, text: this.#detokenizers.get(id)?.finish() ?? "", cachedTokens });
    this.#detokenizers.delete(id);
  }

  /** What has happened since the last call, if anything. */
  takeReport(): StepReport | undefined {
    const report = this.#report;
    if (report.starts.length + report.ids.length + report.endings.length === 0) return undefined;
    this.#report = emptyReport();
    return report;
  }
}
