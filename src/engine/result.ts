import type { Outcome } from "./scheduler/request.ts";
import type { Result, StepLogprobs, Update } from "./types.ts";

/** A result and an update as the engine gives them; the pipeline adds the prompt's index. */
export type RequestResult = Omit<Result, "index">;
export type RequestUpdate = Omit<Update, "index" | "result"> & { result?: RequestResult };

/** Gathers a request's tokens into its result. */
export class ResultBuilder {
  #promptTokens = 0;
  #text = "";
  readonly #tokenIds: number[] = [];
  readonly #tokenTimesMs: number[] = [];
  #logprobs: StepLogprobs[] | undefined;

  begin(promptTokens: number, withLogprobs: boolean): void {
    this.#promptTokens = promptTokens;
    if (withLogprobs) this.#logprobs = [];
  }

  add(tokenId: number, text: string, logprobs: StepLogprobs | undefined, timeMs: number): RequestUpdate {
    this.#text += text;
    this.#tokenIds.push(tokenId);
    this.#tokenTimesMs.push(timeMs);
    if (!logprobs) return { text, tokenIds: [tokenId] };
    this.#logprobs?.push(logprobs);
    return { text, tokenIds: [tokenId], logprobs: [logprobs] };
  }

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
      tokenTimesMs: this.#tokenTimesMs,
    };
    return { text, tokenIds: [], ...(this.#logprobs && { logprobs: [] }), result };
  }
}
