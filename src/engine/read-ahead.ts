// How a call of the library reads its prompts: one at a time, and only so far ahead of the results that it has given.
import type { EngineRequest } from "./input-processor.ts";
import type { RequestUpdate } from "./output-processor.ts";
import type { EngineInfo, Prompt, Prompts } from "./types.ts";

/** How many prompts a call reads beyond the results taken: a full batch and another waiting, so the engine never idles. */
export const readAheadLimit = (maxBatchSize: number) => 2 * maxBatchSize + 16;

/** The size of a chat's images is unknown until it is processed, so only this many chats are read and not yet processed. */
const MAX_UNMEASURED_CHATS = 8;
/** About two steps' worth of the smallest prompts with images. A longer queue would only hold memory. */
const MAX_QUEUED_IMAGE_PROMPTS = { cpu: 16, cuda: 64 };

/** Decides whether a call may read another prompt, from what its open prompts hold. */
export class ReadAhead {
  readonly #info: EngineInfo;
  /** These sets hold the indexes of prompts. A queued one has images, and no output yet. */
  readonly #unmeasured = new Set<number>();
  readonly #queued = new Set<number>();
  /** The bytes of the image files that each unfinished prompt keeps in memory. */
  readonly #held = new Map<number, number>();
  #heldBytes = 0;
  #promptsRead = 0;
  #resultsTaken = 0;

  constructor(info: EngineInfo) {
    this.#info = info;
  }

  get hasOpenPrompts(): boolean {
    return this.#resultsTaken < this.#promptsRead;
  }

  get isFull(): boolean {
    const { maxBatchSize, imageMemoryBytes, backend } = this.#info;
    if (this.#promptsRead - this.#resultsTaken >= readAheadLimit(maxBatchSize)) return true;
    if (imageMemoryBytes === undefined) return false;
    return (
      this.#unmeasured.size >= MAX_UNMEASURED_CHATS ||
      this.#unmeasured.size + this.#queued.size >= MAX_QUEUED_IMAGE_PROMPTS[backend] ||
      this.#heldBytes >= imageMemoryBytes
    );
  }

  /** Returns the prompt's index. */
  onRead(prompt: Prompt): number {
    if (typeof prompt === "object" && prompt !== null && "messages" in prompt) this.#unmeasured.add(this.#promptsRead);
    return this.#promptsRead++;
  }

  /** `request` is undefined if the prompt failed. */
  onProcessed(index: number, request: EngineRequest | undefined): void {
    this.#unmeasured.delete(index);
    if (!request?.imageLoaders) return;
    const bytes = request.imageLoaders.reduce((sum, { heldBytes }) => sum + heldBytes, 0);
    this.#queued.add(index);
    this.#held.set(index, bytes);
    this.#heldBytes += bytes;
  }

  /** Returns whether that made room in the queue. */
  onUpdate(index: number, { result }: RequestUpdate): boolean {
    if (result) {
      this.#heldBytes -= this.#held.get(index) ?? 0;
      this.#held.delete(index);
    }
    return this.#queued.delete(index);
  }

  onResultTaken(): void {
    this.#resultsTaken++;
  }
}

/** Reads a call's prompts one at a time, whether they come as one prompt, an array, an iterable or an async iterable. */
export class PromptReader {
  /** False for an array or a single prompt, which can be read to the end at no cost and with no side effect. */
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

  /** Lets an unfinished iterator clean up, as breaking out of a `for` loop would. */
  async close(): Promise<void> {
    if (this.#state === "finished") return;
    const closing = Promise.resolve(this.#iterator.return?.());
    // A generator closes only after its pending read, which may never finish. The call cannot wait for that.
    if (this.#state === "reading") closing.catch(() => {});
    else await closing;
  }
}
