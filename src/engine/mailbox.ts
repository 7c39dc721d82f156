import type { RequestUpdate } from "./result.ts";
import { MOST_CHOICES } from "./settings.ts";
import type { Update } from "./types.ts";

/** Updates that wait to be taken, oldest first. Those of an answer merge, so a slow reader costs bounded memory. */
export class Mailbox {
  readonly #updates = new Map<number, Update>();

  get size(): number {
    return this.#updates.size;
  }

  /** Yields what arrives meanwhile too. */
  *take(): Generator<Update> {
    for (const [key, update] of this.#updates) {
      this.#updates.delete(key);
      yield update;
    }
  }

  add(index: number, { result, ...produced }: RequestUpdate): void {
    const key = index * MOST_CHOICES + (produced.choice ?? 0);
    let update = this.#updates.get(key);
    if (update) {
      update.text += produced.text;
      update.tokenIds.push(...produced.tokenIds);
      update.logprobs?.push(...(produced.logprobs ?? []));
    } else {
      update = { index, ...produced };
      this.#updates.set(key, update);
    }
    if (!result) return;
    update.result = { index, ...result };
    if (produced.choice === undefined) return;
    // A prompt's result comes after the updates of all its answers.
    this.#updates.delete(key);
    this.#updates.set(key, update);
  }
}
