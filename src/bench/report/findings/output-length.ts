import type { RequestRecord } from "../../record.ts";
import { counted, grouped } from "../../words.ts";
import { adviceFor } from "./advice.ts";
import type { Detector, Evidence } from "./evidence.ts";
import { DOUBTED_SHARE } from "./token-counts.ts";

/** A smaller difference from the work asked for, over the whole run, moves no metric. */
const LEAST_SHARE = 0.01;
/** Text that is tokenized again can come out this much shorter than it was generated, or as much longer. */
const RETOKENIZED_SHARE = 0.8;

function endedEarly(record: RequestRecord): boolean {
  const { outputTokens, askedTokens, tokenSource, finishReason, run } = record;
  // The user may allow an early stop, but not a lower limit than was asked for.
  if ((run.expectsShortOutput || record.mayStop) && finishReason !== "length") return false;
  if (tokenSource === "engine") return outputTokens < askedTokens;
  // Some servers leave the end token out of their count.
  const slack = (finishReason ?? "length") === "length" ? 1 : 0;
  if (tokenSource === "usage") return outputTokens < askedTokens - slack;
  if (slack === 0) return outputTokens < askedTokens;
  if (tokenSource === "tokenizer") return outputTokens < RETOKENIZED_SHARE * askedTokens;
  // If it claims to have reached the limit, or its chunks hold several tokens, the count is what is in doubt.
  return finishReason === undefined && !record.uncounted && outputTokens < askedTokens - slack;
}

function ranOver(record: RequestRecord): boolean {
  const { outputTokens, askedTokens, tokenSource, unexplainedTokens = 0, chunksMs, run } = record;
  const limit = askedTokens * (run.choices ?? 1);
  // A count that raises `token-count` proves nothing, so only the chunks are then believed.
  const arrived = Math.abs(unexplainedTokens) < DOUBTED_SHARE * outputTokens ? outputTokens : chunksMs.length;
  return arrived > 1 + (tokenSource === "tokenizer" ? limit / RETOKENIZED_SHARE : limit);
}

class Mismatches {
  count = 0;
  failed = 0;
  tokens = 0;
  asked = 0;

  add({ outcome, outputTokens, askedTokens }: RequestRecord): void {
    this.count++;
    if (outcome === "failed") this.failed++;
    this.tokens += outputTokens;
    this.asked += askedTokens;
  }

  matter(allAsked: number): boolean {
    return this.failed > 0 || (this.count > 0 && Math.abs(this.asked - this.tokens) >= LEAST_SHARE * allAsked);
  }
}

/** Whether outputs were as long as was asked. */
export class OutputLengths implements Detector {
  readonly #short = new Mismatches();
  readonly #long = new Mismatches();
  #askedTokens = 0;
  #mayStop = 0;
  #sentIgnoreEos = 0;
  #stoppedAnyway = 0;

  /** How many answers were free to end before their limit, though the user did not ask for that. */
  get mayStop(): number {
    return this.#mayStop;
  }

  /** Whether some requests had `ignore_eos`, and the target obeyed it. Some servers accept the field and stop anyway. */
  get wereForced(): boolean {
    return this.#stoppedAnyway < LEAST_SHARE * this.#sentIgnoreEos;
  }

  add(record: RequestRecord): void {
    if (record.outcome === "failed") {
      if (record.error.cause === "short-output") this.#short.add(record);
      if (record.error.cause === "long-output") this.#long.add(record);
    }
    if (record.outcome !== "completed" || record.inputs !== undefined) return;
    if (record.mayStop) this.#mayStop++;
    this.#askedTokens += record.askedTokens;
    if (endedEarly(record)) this.#short.add(record);
    if (ranOver(record)) this.#long.add(record);
    if (record.mayStop || record.run.expectsShortOutput || record.run.droppedIgnoreEos) return;
    this.#sentIgnoreEos++;
    if (endedEarly(record) && record.finishReason !== "length") this.#stoppedAnyway++;
  }

  shortOutput(evidence: Evidence): string | undefined {
    if (!this.#short.matter(this.#askedTokens)) return undefined;
    const { count, tokens, asked } = this.#short;
    // A chunk may hold any number of tokens.
    const extent = evidence.metrics.tokenSources.output.chunks
      ? ""
      : `, with ${grouped(tokens)} of ${counted(asked, "token")}`;
    return (
      `${counted(count, "answer")} ended before the asked length${extent}, ` +
      `so less work was done than was asked for. ${adviceFor("short-output", evidence)}`
    );
  }

  longOutput(evidence: Evidence): string | undefined {
    if (!this.#long.matter(this.#askedTokens)) return undefined;
    const { count, tokens, asked } = this.#long;
    return (
      `${counted(count, "answer")} ran past the limit, with ${counted(tokens, "token")} where ${grouped(asked)} were ` +
      `asked for, so this is not the workload that was asked for. ${adviceFor("long-output", evidence)}`
    );
  }
}
