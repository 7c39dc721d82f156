import { type Distribution, Samples } from "../bench/report/samples.ts";
import type { Connection } from "./connection.ts";
import { PrefixCache } from "./prefix-cache.ts";
import { type Ask, countWords } from "./request.ts";
import { type Step, scriptOf } from "./script.ts";
import { faultOf, type MockSettings } from "./settings.ts";
import type { Task, Timetable } from "./timetable.ts";
import { Wire } from "./wire.ts";

export interface Counters {
  requests: number;
  running: number;
  waiting: number;
  promptTokens: number;
  cachedTokens: number;
  generatedTokens: number;
  preemptions: number;
}

/** How long after it was due the mock made each write. */
export interface Lateness {
  writes: number;
  firstTokenMs: Distribution | null;
  everyWriteMs: Distribution | null;
}

interface Answer extends Task {
  connection: Connection;
  steps: Iterator<Step>;
  step: Step | undefined;
  /** What its script's times count from: its arrival, until it has had to wait. */
  zeroMs: number;
  tokens: number;
  ended: boolean;
}

/** Plays each request's script on the timetable, as many at once as there are slots. */
export class MockGenerator {
  readonly #settings: MockSettings;
  readonly #timetable: Timetable;
  readonly #cache: PrefixCache | undefined;
  readonly #wires = new Map<string, Wire>();
  readonly #waiting = new Set<Answer>();
  readonly #counts = { requests: 0, running: 0, promptTokens: 0, cachedTokens: 0, generatedTokens: 0, preemptions: 0 };
  // Counted in buckets from the start, since growing an array would itself make writes late.
  #firstTokens = new Samples(0);
  #writes = new Samples(0);

  constructor(settings: MockSettings, timetable: Timetable) {
    this.#settings = settings;
    this.#timetable = timetable;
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

  submit(ask: Ask, connection: Connection, arrivedMs: number): void {
    const fault = faultOf(this.#settings, this.#counts.requests++);
    const promptTokens = countWords(ask.prompt);
    const cachedTokens = fault === "cached" ? promptTokens : this.#cache?.admit(ask.prompt);
    const plan = { ask, fault, promptTokens, cachedTokens };
    this.#counts.promptTokens += plan.promptTokens;
    this.#counts.cachedTokens += plan.cachedTokens ?? 0;
    const answer: Answer = {
      connection,
      steps: scriptOf(plan, this.#wireFor(ask), this.#settings),
      step: undefined,
      zeroMs: arrivedMs,
      dueMs: arrivedMs,
      urgent: true,
      tokens: 0,
      ended: false,
      run: () => this.#play(answer),
    };
    connection.onGone = () => {
      if (!this.#waiting.delete(answer)) this.#end(answer, this.#timetable.now());
    };
    if (this.#counts.running === this.#settings.slots) this.#waiting.add(answer);
    else this.#start(answer);
  }

  #wireFor(ask: Ask): Wire {
    const key = `${ask.chat} ${ask.model}`;
    const wire = this.#wires.get(key) ?? new Wire(this.#settings, ask);
    this.#wires.set(key, wire);
    return wire;
  }

  #start(answer: Answer): void {
    this.#counts.running++;
    this.#advance(answer);
  }

  #advance(answer: Answer): void {
    answer.step = answer.steps.next().value;
    if (!answer.step) {
      this.#end(answer, answer.dueMs);
      return;
    }
    answer.dueMs = answer.zeroMs + answer.step.atMs;
    answer.urgent = answer.tokens === 0;
    this.#timetable.add(answer);
  }

  #play(answer: Answer): void {
    if (answer.ended) return;
    const { bytes, tokens, next } = answer.step as Step;
    if (bytes) {
      const lateMs = this.#timetable.now() - answer.dueMs;
      answer.connection.write(bytes);
      this.#writes.add(lateMs);
      if (tokens > 0 && answer.tokens === 0) this.#firstTokens.add(lateMs);
    }
    answer.tokens += tokens;
    this.#counts.generatedTokens += tokens;
    if (next === "finish" || next === "close") answer.connection[next]();
    else if (next === "stall") this.#timetable.stopFor(this.#settings.holdMs);
    else if (next === "pause") {
      answer.zeroMs += this.#settings.holdMs;
      this.#counts.preemptions++;
    }
    this.#advance(answer);
  }

  #end(answer: Answer, atMs: number): void {
    if (answer.ended) return;
    answer.ended = true;
    this.#counts.running--;
    const [next] = this.#waiting;
    if (!next) return;
    this.#waiting.delete(next);
    next.zeroMs = Math.max(next.zeroMs, atMs);
    this.#start(next);
  }
}
