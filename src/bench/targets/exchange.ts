import type { Failure, FailureCause, Outcome } from "../record.ts";
import { counted, grouped } from "../words.ts";
import type { BenchRequest } from "../workload/types.ts";
import type { ResponseListener, Usage } from "./protocol.ts";
import type { ReadLag } from "./read-lag.ts";
import type { Reply } from "./target.ts";

/** What the exchanges of one thread share. */
export interface ExchangeContext {
  keepText: boolean;
  /** Where each request's `inputTokens` came from. */
  inputSource: "tokenizer" | "workload";
  /** For transports that take no timestamps of their own. */
  readLag(): ReadLag;
  onChunk(atMs: number): void;
}

/** Keep-alive comments are bytes, but a stream of nothing else must still end: after this many timeouts. */
const TIMEOUTS_WITHOUT_TEXT = 10;

function parseCount(value: unknown): number | undefined {
  return Number.isSafeInteger(value) && (value as number) >= 0 ? (value as number) : undefined;
}

/** Collects the events of one request's response, and turns them into one `Reply`. */
export class Exchange implements ResponseListener {
  readonly reply: Promise<Reply>;
  readonly #request: BenchRequest;
  readonly #context: ExchangeContext;
  readonly #chunksMs: number[] = [];
  #resolve: ((reply: Reply) => void) | undefined;
  #sentMs: number | undefined;
  #connectMs: number | undefined;
  #stamped = false;
  #heardMs = 0;
  #lagMs = 0;
  #firstReadMs = 0;
  #worstReadMs = 0;
  #text = "";
  #usage: Usage<number> = {};
  #finished = false;
  #finishReason: string | undefined;

  constructor(request: BenchRequest, context: ExchangeContext) {
    this.#request = request;
    this.#context = context;
    this.reply = new Promise((resolve) => {
      this.#resolve = resolve;
    });
  }

  get over(): boolean {
    return this.#resolve === undefined;
  }

  start(): void {
    this.#sentMs = performance.now();
    this.#heardMs = this.#sentMs;
  }

  stamp(atMs: number, lagMs: number): void {
    this.#stamped = true;
    this.#heardMs = atMs;
    this.#lagMs = lagMs;
  }

  connected(ms: number): void {
    this.#connectMs = ms;
  }

  text(text: string): void {
    this.#hear();
    if (text === "" || this.over) return;
    if (this.#chunksMs.push(this.#heardMs) === 1) this.#firstReadMs = this.#lagMs;
    if (this.#lagMs > this.#worstReadMs) this.#worstReadMs = this.#lagMs;
    if (this.#context.keepText) this.#text += text;
    this.#context.onChunk(this.#heardMs);
  }

  usage({ input, output, cached }: Usage<unknown>): void {
    const last = this.#usage;
    // Some servers send zeros until they have counted, or for want of a count.
    this.#usage = {
      input: parseCount(input) || last.input,
      output: parseCount(output) || last.output,
      cached: parseCount(cached) ?? last.cached,
    };
  }

  finish(reason?: string): void {
    this.#finished = true;
    this.#finishReason = reason ?? this.#finishReason;
  }

  end(broken?: string): void {
    const chunks = this.#chunksMs.length;
    if (this.#finished && (chunks > 0 || this.#usage.output)) {
      this.#hear();
      this.#settle({ outcome: "completed" }, this.#heardMs);
    } else if (chunks > 0) {
      const how = broken === undefined ? "ended" : `broke (${broken})`;
      this.fail("lost-final", `The stream ${how} after ${counted(chunks, "chunk")}, with no finish.`);
    } else if (broken === undefined) this.fail("empty", "The reply had no generated text.");
    else this.fail("connection", broken);
  }

  fail(cause: FailureCause, message: string): void {
    this.#hear();
    this.#settle({ outcome: "failed", error: { cause, message } }, this.#heardMs);
  }

  interrupt(): void {
    this.#settle({ outcome: "interrupted" }, performance.now());
  }

  /**
   * A request that has no first token yet is taken to be queued for as long as others get tokens. `progressMs` is when
   * any last did.
   */
  isOverdue(nowMs: number, timeoutMs: number, progressMs: number): boolean {
    if (this.#sentMs === undefined) return false;
    const textMs = this.#chunksMs.at(-1) ?? Math.max(this.#sentMs, progressMs);
    return nowMs - Math.max(this.#heardMs, textMs) >= timeoutMs || nowMs - textMs >= TIMEOUTS_WITHOUT_TEXT * timeoutMs;
  }

  timeOut(timeoutMs: number): void {
    const chunks = this.#chunksMs.length;
    const limit = `--timeout ${timeoutMs / 1000}`;
    const error: Failure =
      chunks === 0
        ? { cause: "timeout", message: `No text came (${limit}).` }
        : { cause: "lost-final", message: `The stream hung after chunk ${grouped(chunks)} (${limit}).` };
    this.#settle({ outcome: "failed", error: { ...error, timedOut: true } }, performance.now());
  }

  #hear(): void {
    if (this.#stamped) return;
    this.#heardMs = performance.now();
    this.#lagMs = this.#context.readLag().at(this.#heardMs);
  }

  #settle(outcome: Outcome, endMs: number): void {
    const { input, output, cached } = this.#usage;
    const tokenSource = output === undefined ? "chunks" : "usage";
    const inputSource = input === undefined ? this.#context.inputSource : "usage";
    this.#resolve?.({
      sentMs: this.#sentMs ?? endMs,
      endMs,
      chunksMs: this.#chunksMs,
      connectMs: this.#connectMs,
      readLag: { firstReadMs: this.#firstReadMs, worstReadMs: this.#worstReadMs },
      text: this.#context.keepText ? this.#text : undefined,
      finishReason: this.#finishReason,
      inputTokens: input ?? this.#request.inputTokens,
      outputTokens: output ?? this.#chunksMs.length,
      cachedTokens: cached,
      ownTokens: cached ? this.#request.inputTokens : undefined,
      tokenSource,
      inputSource: inputSource === tokenSource ? undefined : inputSource,
      ...outcome,
    });
    this.#resolve = undefined;
  }
}
