import type { Engine, EngineHalt } from "./engine.ts";
import { Mailbox } from "./mailbox.ts";
import { onAbort } from "./on-abort.ts";
import { PromptSource } from "./prompt-source.ts";
import { type RequestUpdate, ResultBuilder } from "./result.ts";
import { ABORTED, type Outcome } from "./scheduler/request.ts";
import type { GenerationSettings, Prompts, Update } from "./types.ts";

interface CallPlan {
  prompts: Prompts;
  settings: GenerationSettings;
  signal: AbortSignal | undefined;
  /** Leave out the updates before each prompt's last. */
  resultsOnly: boolean;
}

/** A full batch and as many again in line, so that the engine never waits for the next prompt. */
export function readAheadLimit(maxBatchSize: number): number {
  return 2 * maxBatchSize + 16;
}

/** One call of the pipeline: feeds prompts to the engine as fast as their results are taken, and yields the updates. */
export class Call {
  readonly #engine: Engine;
  readonly #plan: CallPlan;
  readonly #source: PromptSource;
  readonly #cancels = new Map<number, () => void>();
  readonly #untaken = new Mailbox();
  #readPrompts = 0;
  #takenResults = 0;
  #feeding = false;
  /** Set when the call is cut short: how the prompts that were never submitted end. */
  #cutShort: Outcome | undefined;
  #doneReading = false;
  #failure: { error: unknown } | undefined;
  #wakeConsumer = () => {};

  constructor(engine: Engine, plan: CallPlan) {
    this.#engine = engine;
    this.#plan = plan;
    this.#source = new PromptSource(plan.prompts);
  }

  async *updates(): AsyncGenerator<Update> {
    const { halted } = this.#engine;
    const { signal } = this.#plan;
    const unwatchEngine = onAbort(halted, () => this.#onHalt(halted.reason));
    const unwatchSignal = signal && onAbort(signal, () => this.#cut(ABORTED));
    try {
      void this.#feed();
      while (this.#takenResults < this.#readPrompts || this.#morePrompts) {
        if (this.#untaken.size === 0) {
          await new Promise<void>((resolve) => {
            this.#wakeConsumer = resolve;
          });
        }
        for (const update of this.#untaken.take()) {
          if (update.result) {
            this.#takenResults++;
            void this.#feed();
          }
          yield update;
        }
      }
      if (this.#failure) throw this.#failure.error;
    } finally {
      this.#doneReading = true;
      unwatchEngine();
      unwatchSignal?.();
      this.#cut(ABORTED);
      await this.#source.close();
    }
  }

  /** An array is read to its end even so, to give each of its prompts a result. */
  get #morePrompts(): boolean {
    return !this.#doneReading && !(this.#cutShort && this.#source.lazy);
  }

  async #feed(): Promise<void> {
    if (this.#feeding) return;
    this.#feeding = true;
    const limit = readAheadLimit(this.#engine.info.maxBatchSize);
    try {
      while (this.#morePrompts && this.#readPrompts - this.#takenResults < limit) {
        const next = await this.#source.read();
        if (next.done || this.#doneReading) {
          this.#doneReading = true;
          break;
        }
        const index = this.#readPrompts++;
        const listener = (update: RequestUpdate) => this.#receive(index, update);
        if (this.#cutShort) listener(new ResultBuilder().finish(this.#cutShort));
        else this.#cancels.set(index, this.#engine.submit(next.value, this.#plan.settings, listener));
      }
    } catch (error) {
      this.#doneReading = true;
      this.#failure ??= { error };
      this.#cut(ABORTED);
    }
    this.#feeding = false;
    this.#wakeConsumer();
  }

  #receive(index: number, update: RequestUpdate): void {
    if (update.result) this.#cancels.delete(index);
    else if (this.#plan.resultsOnly) return;
    this.#untaken.add(index, update);
    this.#wakeConsumer();
  }

  #onHalt(halt: EngineHalt): void {
    // Returning as if all was well would lose the unread prompts in silence.
    if (halt.outcome.reason === "error" && this.#source.lazy && this.#morePrompts) this.#failure ??= { error: halt };
    this.#cut(halt.outcome);
  }

  #cut(outcome: Outcome): void {
    if (this.#cutShort) return;
    this.#cutShort = outcome;
    // On a failure the engine ends them itself, with the cause.
    if (outcome.reason === "aborted") for (const cancel of this.#cancels.values()) cancel();
    this.#wakeConsumer();
  }
}
