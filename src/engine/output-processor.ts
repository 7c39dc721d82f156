// From the worker's tokens to the updates and results that a caller reads.
import type { Outcome } from "./scheduler/request.ts";
import { MAX_CHOICES } from "./settings.ts";
import type { Choice, Result, StepLogprobs, Update } from "./types.ts";

/** A result and an update before `OutputCollector` adds their index in the call. */
export type RequestResult = Omit<Result, "index">;
export type RequestUpdate = Omit<Update, "index" | "result"> & { result?: RequestResult };

/** Receives the updates of a request's choices. Each choice has exactly one update with a result, its last. */
export type ChoiceListener = (update: RequestUpdate, choice: number) => void;

/** Accumulates the tokens of one choice into its result. */
export class ResultBuilder {
  /** The engine appends to it, for the first choice of a request that asks. */
  promptLogprobs: StepLogprobs[] | undefined;
  readonly #promptTokens: number;
  #text = "";
  readonly #tokenIds: number[] = [];
  readonly #tokenTimesMs: number[] = [];
  readonly #logprobs: StepLogprobs[] | undefined;

  constructor(promptTokens = 0, withLogprobs = false) {
    this.#promptTokens = promptTokens;
    this.#logprobs = withLogprobs ? [] : undefined;
  }

  add(tokenId: number, text: string, logprobs: StepLogprobs | undefined, timeMs: number): RequestUpdate {
    this.#text += text;
    this.#tokenIds.push(tokenId);
    this.#tokenTimesMs.push(timeMs);
    if (!logprobs) return { text, tokenIds: [tokenId] };
    this.#logprobs?.push(logprobs);
    return { text, tokenIds: [tokenId], logprobs: [logprobs] };
  }

  /** Gives the last update. `text` is what the detokenizer had held back. */
  finish(outcome: Outcome, text = "", cachedTokens = 0): RequestUpdate {
    const result: RequestResult = {
      text: this.#text + text,
      tokenIds: this.#tokenIds,
      promptTokens: this.#promptTokens,
      cachedTokens,
      outputTokens: this.#tokenIds.length,
      finishReason: outcome.reason,
      ...(outcome.reason === "error" && { error: outcome.error }),
      ...("score" in outcome && { score: outcome.score }),
      ...(this.#logprobs && { logprobs: this.#logprobs }),
      ...(this.promptLogprobs && { promptLogprobs: this.promptLogprobs }),
      tokenTimesMs: this.#tokenTimesMs,
    };
    return { text, tokenIds: [], ...(this.#logprobs && { logprobs: [] }), result };
  }
}

function padChoice(
  { promptTokens, cachedTokens, promptLogprobs, ...choice }: RequestResult,
  length: number,
  padId?: number,
): Choice {
  if (padId === undefined) return choice;
  return { ...choice, tokenIds: [...choice.tokenIds, ...Array(length - choice.tokenIds.length).fill(padId)] };
}

/** The library gives one result per prompt. This holds back the choices' results until the last, and combines them. */
export function combineChoices(
  { choices: count, padId }: { choices: number; padId: number | undefined },
  listener: (update: RequestUpdate) => void,
): ChoiceListener {
  if (count === 1) return listener;
  const results: RequestResult[] = [];
  let unfinished = count;
  return ({ result, ...update }, choice) => {
    if (result) results[choice] = result;
    if (!result || --unfinished > 0) return listener({ ...update, choice });
    const longest = Math.max(...results.map(({ outputTokens }) => outputTokens));
    const choices = results.map((each) => padChoice(each, longest, padId));
    listener({ ...update, choice, result: { ...(results[0] as RequestResult), ...choices[0], choices } });
  };
}

/**
 * The queue between the engine and one reader: a library call, or a request to the server. Unread updates of the same
 * choice are merged, so the engine never waits for a slow reader and the queue's length is bounded.
 */
export class OutputCollector<AbortReason> {
  readonly #unread = new Map<number, Update>();
  readonly #controller = new AbortController();
  #abortReason: AbortReason | undefined;
  #wakeReader = () => {};

  get empty(): boolean {
    return this.#unread.size === 0;
  }

  /** Pass it to `Engine.addRequest` with each request that writes here. */
  get signal(): AbortSignal {
    return this.#controller.signal;
  }

  get abortReason(): AbortReason | undefined {
    return this.#abortReason;
  }

  /** Aborts the reader's unfinished requests. Only the first reason is kept. */
  abort(reason: AbortReason): void {
    this.#abortReason ??= reason;
    this.#controller.abort(reason);
    this.wake();
  }

  put(index: number, { result, ...delta }: RequestUpdate): void {
    this.wake();
    const key = index * MAX_CHOICES + (delta.choice ?? 0);
    let update = this.#unread.get(key);
    if (update) {
      update.text += delta.text;
      update.tokenIds.push(...delta.tokenIds);
      update.logprobs?.push(...(delta.logprobs ?? []));
    } else {
      update = { index, ...delta };
      this.#unread.set(key, update);
    }
    if (!result) return;
    update.result = { index, ...result };
    if (delta.choice === undefined) return;
    // Move the update to the back, because a prompt's result must follow the updates of all its choices.
    this.#unread.delete(key);
    this.#unread.set(key, update);
  }

  /** Yields the unread updates, oldest first, including those that arrive during the loop. */
  *take(): Generator<Update> {
    for (const [key, update] of this.#unread) {
      this.#unread.delete(key);
      yield update;
    }
  }

  /** Resolves at the next `put`, `abort` or `wake`. */
  wait(): Promise<void> {
    return new Promise((resolve) => {
      this.#wakeReader = resolve;
    });
  }

  wake(): void {
    this.#wakeReader();
  }
}
