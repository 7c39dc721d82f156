import type { RequestRecord } from "../../record.ts";
import { counted, grouped, percent } from "../../words.ts";
import type { Delivery } from "../delivery.ts";
import { adviceFor } from "./advice.ts";
import type { Detector, Evidence } from "./evidence.ts";

/** Less work missing than this moves no metric. */
const SHORT_SHARE = 0.01;
/** `buffered-stream` is raised when this share of the streamed tokens was buffered. */
const BUFFERED_SHARE = 0.25;
/** Text that is tokenized again can come out this much shorter than it was generated. */
const RETOKENIZED_SHARE = 0.8;

function endedEarly({ outputTokens, askedTokens, tokenSource, finishReason }: RequestRecord): boolean {
  // Some servers leave the end token out of their count.
  const slack = finishReason === "length" ? 1 : 0;
  if (tokenSource === "engine" || tokenSource === "usage") return outputTokens < askedTokens - slack;
  if (finishReason !== undefined) return finishReason !== "length" && outputTokens < askedTokens;
  return tokenSource === "tokenizer" && outputTokens < RETOKENIZED_SHARE * askedTokens;
}

/** Whether answers were as long as asked, and came as they were made. */
export class OutputChecks implements Detector {
  readonly #short = { count: 0, failed: 0, tokens: 0, asked: 0 };
  readonly #buffered = { whole: 0, clumps: 0, tokens: 0 };
  #askedTokens = 0;
  #tokens = 0;

  add(record: RequestRecord, delivery: Delivery): void {
    const failedShort = record.outcome === "failed" && record.error.cause === "short-output";
    if (failedShort) this.#short.failed++;
    else if (record.outcome !== "completed") return;
    this.#askedTokens += record.askedTokens;
    if (failedShort || (!record.run.expectsShortOutput && endedEarly(record))) {
      this.#short.count++;
      this.#short.tokens += record.outputTokens;
      this.#short.asked += record.askedTokens;
    }
    this.#tokens += delivery.tokens;
    if (delivery.kind !== "whole" && delivery.kind !== "clumps") return;
    this.#buffered[delivery.kind]++;
    this.#buffered.tokens += delivery.tokens;
  }

  shortOutput(evidence: Evidence): string | undefined {
    const { count, failed, tokens, asked } = this.#short;
    if (count === 0 || (failed === 0 && asked - tokens < SHORT_SHARE * this.#askedTokens)) return undefined;
    // A chunk may hold any number of tokens.
    const extent = evidence.metrics.tokenSources.output.chunks
      ? ""
      : `, with ${grouped(tokens)} of ${counted(asked, "token")}`;
    return (
      `${counted(count, "answer")} ended before the asked length${extent}, ` +
      `so less work was done than was asked for. ${adviceFor("short-output", evidence)}`
    );
  }

  bufferedStream({ metrics: { requests } }: Evidence): string | undefined {
    const { whole, clumps, tokens } = this.#buffered;
    if (tokens === 0 || tokens < BUFFERED_SHARE * this.#tokens) return undefined;
    const how = whole >= clumps ? "all at once" : "in clumps of ten chunks or more";
    return (
      `${counted(whole + clumps, "answer")} (${percent((whole + clumps) / requests.completed)}) arrived ${how}, so ` +
      "TTFT, TPOT and ITL mean little; end-to-end latency and RPS hold. Turn off buffering and compression " +
      "in any proxy (nginx: proxy_buffering off), or check that the server streams."
    );
  }
}
