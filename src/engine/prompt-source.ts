import type { Prompt, Prompts } from "./types.ts";

/** Reads prompts one at a time, from any of the forms that a call takes. */
export class PromptSource {
  /** False for an array or a single prompt, whose end can be reached at no cost and with no side effect. */
  readonly lazy: boolean;
  readonly #iterator: Iterator<Prompt> | AsyncIterator<Prompt>;
  #state: "ready" | "reading" | "finished" = "ready";

  constructor(prompts: Prompts) {
    const isObject = typeof prompts === "object" && prompts !== null;
    if (isObject && Symbol.asyncIterator in prompts) {
      this.#iterator = prompts[Symbol.asyncIterator]();
      this.lazy = true;
    } else if (isObject && Symbol.iterator in prompts) {
      this.#iterator = prompts[Symbol.iterator]();
      this.lazy = !Array.isArray(prompts);
    } else {
      this.#iterator = [prompts].values();
      this.lazy = false;
    }
  }

  async read(): Promise<IteratorResult<Prompt>> {
    this.#state = "reading";
    let next: IteratorResult<Prompt> | undefined;
    try {
      next = await this.#iterator.next();
      return next;
    } finally {
      this.#state = !next || next.done ? "finished" : "ready";
    }
  }

  /** Lets an unfinished source clean up, as leaving a `for` loop would. */
  async close(): Promise<void> {
    if (this.#state === "finished") return;
    const closing = Promise.resolve(this.#iterator.return?.());
    // A generator that is stalled in a read closes only after it, which may be never; by then nobody is left to tell.
    if (this.#state === "reading") closing.catch(() => {});
    else await closing;
  }
}
