import type { Engine } from "../engine/engine.ts";
import { Mailbox } from "../engine/mailbox.ts";
import type { RequestUpdate } from "../engine/result.ts";
import type { CheckedRequest } from "../engine/submission.ts";
import type { Result, Update } from "../engine/types.ts";
import { inClientTerms } from "./client-terms.ts";
import type { Metrics } from "./metrics.ts";
import { Refusal } from "./refusal.ts";
import type { GenerationRequest } from "./request.ts";

interface GenerationContext {
  engine: Engine;
  metrics: Metrics;
  /** Hears of the sequences that no longer wait or run, until it has heard of all. */
  onSequencesEnded(count: number): void;
  /** Comes once, after the last of those. It does not wait for the reader. */
  onEnded(): void;
}

/** One admitted request: its sequences in the engine, and what its reader has not taken yet. */
export class Generation {
  readonly arrivedMs = performance.now();
  readonly results: Result[] = [];
  firstTokenMs: number | undefined;
  refusal: Refusal | undefined;
  readonly #context: GenerationContext;
  readonly #cancels: (() => void)[] = [];
  readonly #untaken = new Mailbox();
  #unended: number;
  #wakeReader = () => {};

  constructor(request: GenerationRequest, sequences: number, context: GenerationContext) {
    this.#context = context;
    this.#unended = sequences;
    void this.#start(request);
  }

  /** Ends what is still open. The reader gets what has been produced, and then this refusal. */
  cut(refusal: Refusal): void {
    if (this.refusal || this.#unended === 0) return;
    this.refusal = refusal;
    for (const cancel of this.#cancels) cancel();
    this.#wakeReader();
  }

  /** Everything since the last call, as soon as there is something. Nothing means that all is over. */
  async take(): Promise<Update[]> {
    if (this.#untaken.size === 0 && this.#unended > 0 && !this.refusal) {
      await new Promise<void>((resolve) => {
        this.#wakeReader = resolve;
      });
    }
    if (this.#untaken.size === 0 && this.refusal) throw this.refusal;
    return [...this.#untaken.take()];
  }

  /** All prompts are checked before any runs, and one at a time, so that a long list holds up nobody's tokenizing. */
  async #start(request: GenerationRequest): Promise<void> {
    const { prompts, settings, choices = 1, fieldNames, promptOptions, onPrompt } = request;
    const checked: CheckedRequest[] = [];
    for (const prompt of prompts) {
      try {
        const next = await this.#context.engine.check(prompt, { ...settings, n: choices }, promptOptions);
        onPrompt?.(next);
        checked.push(next);
      } catch (error) {
        const { kind, message, field } = inClientTerms(error, fieldNames);
        this.cut(new Refusal(kind, prompts.length > 1 ? `Prompt ${checked.length + 1}: ${message}` : message, field));
      }
      if (this.refusal) return this.#count(this.#unended);
    }
    for (const [at, each] of checked.entries()) this.#run(each, at * choices);
  }

  #run(request: CheckedRequest, firstIndex: number): void {
    const { engine, metrics } = this.#context;
    const meters = Array.from({ length: request.choices }, () => metrics.follow(this.arrivedMs, request.prompt.length));
    const listener = (update: RequestUpdate, choice: number) => {
      const [index, meter] = [firstIndex + choice, meters[choice]];
      const { result } = update;
      if (result?.finishReason === "error") this.cut(new Refusal("failed", result.error ?? "The engine failed."));
      if (result?.finishReason === "aborted") this.cut(new Refusal("unavailable", "The engine is closed."));
      if (!this.refusal) this.#untaken.add(index, update);
      this.#wakeReader();
      if (result) {
        this.results[index] = { index, ...result };
        meter?.end(result);
        this.#count(1);
      } else {
        const now = performance.now();
        this.firstTokenMs ??= now;
        meter?.token(now);
      }
    };
    this.#cancels.push(engine.run(request, listener, (timeMs, choice) => meters[choice]?.start(timeMs)));
  }

  #count(ended: number): void {
    this.#unended -= ended;
    this.#context.onSequencesEnded(ended);
    if (this.#unended === 0) this.#context.onEnded();
  }
}
