import type { Engine } from "../engine/engine.ts";
import { onAbort } from "../engine/on-abort.ts";
import type { Tokenizer } from "../engine/text/tokenizer.ts";
import type { EngineInfo, Result, Update } from "../engine/types.ts";
import { keyCheck } from "./api-keys.ts";
import { inClientTerms } from "./client-terms.ts";
import { Generation } from "./generation.ts";
import { type Ended, type Log, logRequest } from "./log.ts";
import { Metrics } from "./metrics.ts";
import { clientLeft, Refusal } from "./refusal.ts";
import type { Caller, GenerationRequest } from "./request.ts";
import { checkLimits } from "./request-limits.ts";

export interface ServiceOptions {
  modelName: string;
  /** llmbench's own. */
  version: string;
  apiKeys: readonly string[];
  /** How many sequences may wait beyond a full batch. */
  maxQueue: number;
  log: Log;
  logPrompts: boolean;
}

/** What every protocol translates onto: keys, admission, cancellation, metrics and logs, around one engine. */
export class Service {
  readonly modelName: string;
  readonly version: string;
  readonly info: EngineInfo;
  readonly tokenizer: Tokenizer | undefined;
  readonly metrics: Metrics;
  /** Throws a `Refusal` for a missing or wrong key. Generating checks it too; this is for other calls. */
  readonly authorize: (authorization: string | undefined) => void;
  readonly #engine: Engine;
  readonly #options: ServiceOptions;
  readonly #open = new Set<Generation>();
  readonly #recorded = new WeakSet<Refusal>();
  #openSequences = 0;
  #closedBecause: string | undefined;
  #onIdle = () => {};

  constructor(engine: Engine, options: ServiceOptions) {
    this.modelName = options.modelName;
    this.version = options.version;
    this.info = engine.info;
    this.tokenizer = engine.tokenizer;
    this.metrics = new Metrics(engine, options.modelName, () => this.#openSequences);
    this.authorize = keyCheck(options.apiKeys);
    this.#engine = engine;
    this.#options = options;
  }

  /** False once the engine is dead or stuck. */
  get live(): boolean {
    return !this.#engine.halted.aborted && !this.#engine.overdue;
  }

  /** Why no request would be admitted, if that is so. A full queue does not count. */
  get whyUnready(): string | undefined {
    const { halted, overdue } = this.#engine;
    if (halted.aborted) return halted.reason.message;
    return overdue ? "The engine has stopped making progress." : this.#closedBecause;
  }

  checkReady(): void {
    const { whyUnready } = this;
    if (whyUnready) throw new Refusal("unavailable", whyUnready);
  }

  get openRequests(): number {
    return this.#open.size;
  }

  /**
   * Each item is all that the sequences have produced since the last was taken, merged to one update for each, so a
   * reader may wait for its client as long as it likes. Every sequence ends with `stop` or `length`, or else the
   * stream throws a `Refusal`: before its first item, if the request is at fault. Leaving the loop cancels.
   */
  async *stream(caller: Caller, request: GenerationRequest): AsyncGenerator<Update[], void> {
    const generation = this.#admit(caller, request);
    try {
      for (let updates = await generation.take(); updates.length > 0; updates = await generation.take()) yield updates;
    } catch (refusal) {
      this.#recorded.add(refusal as Refusal);
      throw refusal;
    } finally {
      if (this.#open.has(generation)) generation.cut(clientLeft());
    }
  }

  /** The results by index, or a `Refusal`. */
  async complete(caller: Caller, request: GenerationRequest): Promise<Result[]> {
    const results: Result[] = [];
    for await (const updates of this.stream(caller, request)) {
      for (const { index, result } of updates) if (result) results[index] = result;
    }
    return results;
  }

  /** Logs and counts a refusal of the protocol's own. One that came from this service is not counted again. */
  recordRefusal(caller: Ended["caller"], refusal: Refusal): void {
    if (!this.#recorded.has(refusal)) this.#record({ caller, refusal });
  }

  /** Admits nothing more, and resolves once the open requests have left the engine. Call it once. */
  drain(): Promise<void> {
    this.#closedBecause = "The server is shutting down.";
    return new Promise((resolve) => {
      this.#onIdle = resolve;
      if (this.#open.size === 0) resolve();
    });
  }

  endOpenRequests(refusal: Refusal): void {
    for (const generation of this.#open) generation.cut(refusal);
  }

  #admit(caller: Caller, request: GenerationRequest): Generation {
    let sequences: number;
    try {
      sequences = this.#checkAdmission(caller, request);
    } catch (error) {
      const refusal = inClientTerms(error, request.fieldNames);
      this.#record({ caller, refusal, request });
      throw refusal;
    }
    this.#openSequences += sequences;
    const generation: Generation = new Generation(request, sequences, {
      engine: this.#engine,
      metrics: this.metrics,
      onSequencesEnded: (count) => {
        this.#openSequences -= count;
      },
      onEnded: () => {
        unwatch();
        const { refusal, results, arrivedMs, firstTokenMs } = generation;
        if (!refusal) this.metrics.completed(results);
        const ttftMs = firstTokenMs && firstTokenMs - arrivedMs;
        this.#record({ caller, refusal, request, results, ttftMs, totalMs: performance.now() - arrivedMs });
        this.#open.delete(generation);
        if (this.#open.size === 0) this.#onIdle();
      },
    });
    this.#open.add(generation);
    const unwatch = onAbort(caller.signal, () => generation.cut(clientLeft()));
    return generation;
  }

  #checkAdmission(caller: Caller, request: GenerationRequest): number {
    this.authorize(caller.authorization);
    this.checkReady();
    const { maxQueue } = this.#options;
    const capacity = this.info.maxBatchSize + maxQueue;
    const sequences = checkLimits(request, capacity, this.info.sessionLen);
    if (this.#openSequences + sequences <= capacity) return sequences;
    throw new Refusal("overloaded", `The queue of ${maxQueue} is full. Try again, or raise the server's --max-queue.`);
  }

  #record(ended: Ended): void {
    if (ended.refusal) {
      this.#recorded.add(ended.refusal);
      this.metrics.refused(ended.refusal.kind);
    }
    logRequest(this.#options.log, this.#options.logPrompts, ended);
  }
}
