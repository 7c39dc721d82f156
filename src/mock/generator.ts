import { type Distribution, Samples } from "../bench/report/samples.ts";
import type { Connection } from "./connection.ts";
import { PrefixCache } from "./prefix-cache.ts";
import { countWords, type MockRequest } from "./request.ts";
import { buildScript, type Step } from "./script.ts";
import { type MockSettings, pickFault } from "./settings.ts";
import type { Task, TimerQueue } from "./timer-queue.ts";

export interface Counters {
  requests: number;
  running: number;
  waiting: number;
  promptTokens: number;
  cachedTokens: number;
  generatedTokens: number;
  preemptions: number;
  /** Steps of speculative decoding, and the draft tokens that they accepted. */
  drafts: number;
  acceptedTokens: number;
}

/** How long after it was due the mock made each write. */
export interface Lateness {
  writes: number;
  firstTokenMs: Distribution | null;
  everyWriteMs: Distribution | null;
}

interface ActiveRequest extends Task {
  connection: Connection;
  steps: Iterator<Step>;
  step: Step | undefined;
  /** The zero of the script's times: the arrival, or the moment that a queued request got its slot. */
  zeroMs: number;
  tokens: number;
  ended: boolean;
}

/** Plays each request's script, for as many requests at once as there are slots. */
export class MockGenerator {
  readonly #settings: MockSettings;
  readonly #timers: TimerQueue;
  readonly #cache: PrefixCache | undefined;
  readonly #waiting = new Set<ActiveRequest>();
  readonly #counts = {
    requests: 0,
    running: 0,
    promptTokens: 0,
    cachedTokens: 0,
    generatedTokens: 0,
    preemptions: 0,
    drafts: 0,
    acceptedTokens: 0,
  };
  // Counted in buckets from the start, since growing an array would itself make writes late.
  #firstTokens = new Samples(0);
  #writes = new Samples(0);
  /** When the slots were last all taken. A request that came before then, and was parsed after, has still waited. */
  #fullUntilMs = 0;

  constructor(settings: MockSettings, timers: TimerQueue) {
    this.#settings = settings;
    this.#timers = timers;
    this.#cache = settings.prefixCache ? new PrefixCache() : undefined;
  }

  counters(): Counters {
    return { ...this.#counts, waiting: this.#waiting.size };
  }

  lateness(): Lateness {
    return {
      writes: this.#writes.count,
      firstTokenMs: this.#firstTokens.distribution(),
      everyWriteMs: this.#writes.distribution(),
    };
  }

  forgetLateness(): void {
    this.#firstTokens = new Samples(0);
    this.#writes = new Samples(0);
  }

  submit(request: MockRequest, connection: Connection, arrivedMs: number): void {
    const fault = pickFault(this.#settings, this.#counts.requests++);
    const promptTokens = countWords(request.prompt);
    const cachedTokens = fault === "cached" ? promptTokens : this.#cache?.admit(request.prompt);
    const plan = { id: `mock-${this.#counts.requests}`, request, fault, promptTokens, cachedTokens };
    this.#counts.promptTokens += plan.promptTokens;
    this.#counts.cachedTokens += plan.cachedTokens ?? 0;
    const active: ActiveRequest = {
      connection,
      steps: buildScript(plan, this.#settings),
      step: undefined,
      zeroMs: Math.max(arrivedMs, this.#fullUntilMs),
      dueMs: arrivedMs,
      kind: "first-token",
      tokens: 0,
      ended: false,
      run: () => this.#play(active),
    };
    connection.onGone = () => {
      if (!this.#waiting.delete(active)) this.#end(active, this.#timers.now());
    };
    if (this.#counts.running === this.#settings.slots) this.#waiting.add(active);
    else this.#start(active);
  }

  #start(active: ActiveRequest): void {
    this.#counts.running++;
    this.#advance(active);
  }

  #advance(active: ActiveRequest): void {
    active.step = active.steps.next().value;
    if (!active.step) {
      this.#end(active, active.dueMs);
      return;
    }
    active.dueMs = active.zeroMs + active.step.atMs;
    active.kind = active.tokens === 0 ? "first-token" : undefined;
    this.#timers.add(active);
  }

  #play(active: ActiveRequest): void {
    if (active.ended) return;
    const { bytes, tokens, next } = active.step as Step;
    if (bytes) {
      const lateMs = this.#timers.now() - active.dueMs;
      active.connection.write(bytes);
      this.#writes.add(lateMs);
      if (tokens > 0 && active.tokens === 0) this.#firstTokens.add(lateMs);
    }
    const { draftTokens, tokensPerChunk } = this.#settings;
    if (draftTokens && tokens > 0) {
      // Each step gives one token besides the accepted ones.
      const steps = Math.ceil(tokens / tokensPerChunk);
      this.#counts.drafts += steps;
      this.#counts.acceptedTokens += tokens - steps;
    }
    active.tokens += tokens;
    this.#counts.generatedTokens += tokens;
    if (next === "finish" || next === "close") active.connection[next]();
    else if (next === "stall") this.#timers.stopFor(this.#settings.holdMs);
    else if (next === "pause") {
      active.zeroMs += this.#settings.holdMs;
      this.#counts.preemptions++;
    }
    this.#advance(active);
  }

  #end(active: ActiveRequest, atMs: number): void {
    if (active.ended) return;
    active.ended = true;
    if (this.#counts.running-- === this.#settings.slots) this.#fullUntilMs = atMs;
    const [next] = this.#waiting;
    if (!next) return;
    this.#waiting.delete(next);
    next.zeroMs = Math.max(next.zeroMs, atMs);
    this.#start(next);
  }
}
