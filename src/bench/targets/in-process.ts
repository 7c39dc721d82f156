import type { Engine } from "../../engine/engine.ts";
import type { GenerationSettings, Prompt, Result } from "../../engine/types.ts";
import { messageOf } from "../../errors.ts";
import type { RecordOutcome } from "../record.ts";
import type { BenchRequest, Workload } from "../workload/types.ts";
import type { Reply, Target } from "./target.ts";

export interface InProcessOptions extends Pick<GenerationSettings, "temperature" | "topK" | "topP" | "responseFormat"> {
  seed: number;
  /** Use the pipeline's streaming call in place of its batch call. */
  stream: boolean;
}

const WARM_UP = { requests: 4, promptTokens: 16, outputTokens: 4 };

/** An answer of another length is other work than was asked for, so it can't count as a success. */
export function classifyResult({ finishReason, outputTokens, error = "" }: Result, askedTokens: number): RecordOutcome {
  if (finishReason === "error") return { outcome: "failed", error: { cause: "engine", message: error } };
  if (finishReason === "aborted") return { outcome: "interrupted" };
  // EOS is ignored, so only a format that is complete can stop an answer.
  if (outputTokens === askedTokens || finishReason === "stop") return { outcome: "completed" };
  const cause = outputTokens < askedTokens ? "short-output" : "long-output";
  return { outcome: "failed", error: { cause, message: `${outputTokens} of the ${askedTokens} tokens asked for` } };
}

export class InProcessTarget implements Target {
  readonly #engine: Engine;
  readonly #options: InProcessOptions;

  constructor(engine: Engine, options: InProcessOptions) {
    this.#engine = engine;
    this.#options = options;
  }

  /** Touches the weights and the code paths, then has the engine forget the prompts and zero its counters. */
  async warmUp(workload: Workload): Promise<void> {
    const replies = Array.from({ length: Math.min(workload.count, WARM_UP.requests) }, (_, index) => {
      const request = workload.requestAt(index);
      return this.#send({
        ...request,
        prompt: (request.prompt as Int32Array).slice(0, WARM_UP.promptTokens),
        outputTokens: Math.min(request.outputTokens, WARM_UP.outputTokens),
      });
    });
    await Promise.all(replies);
    await this.#engine.reset();
  }

  async prepare(request: BenchRequest, signal: AbortSignal): Promise<() => Promise<Reply>> {
    return () => this.#send(request, signal);
  }

  async #send(request: BenchRequest, signal?: AbortSignal): Promise<Reply> {
    const { temperature, topK, topP, responseFormat, seed } = this.#options;
    const prompt: Prompt = {
      tokenIds: Array.from(request.prompt as Int32Array),
      // With a minimum, an answer that the cache cannot hold is refused at once, and not cut short after the work.
      minTokens: request.outputTokens,
      maxTokens: request.outputTokens,
      ignoreEos: true,
      temperature,
      topK,
      topP,
      responseFormat,
      seed: seed + request.index,
    };
    const sent = { sentMs: performance.now(), inputTokens: request.inputTokens, tokenSource: "engine" } as const;
    try {
      const { result, isCancelled } = await this.#call(prompt, signal, request.cancelAfterChunks);
      const { tokenTimesMs: chunksMs, outputTokens, cachedTokens, tokenIds } = result;
      return {
        ...sent,
        endMs: performance.now(),
        chunksMs,
        outputTokens,
        cachedTokens,
        tokenIds,
        ...(isCancelled ? { outcome: "cancelled" } : classifyResult(result, request.outputTokens)),
      };
    } catch (thrown) {
      const error = { cause: "engine", message: messageOf(thrown) } as const;
      return { ...sent, endMs: performance.now(), chunksMs: [], outputTokens: 0, outcome: "failed", error };
    }
  }

  async #call(prompt: Prompt, stop: AbortSignal | undefined, cancelAfterChunks: number | undefined) {
    let result: Result | undefined;
    const cancel = cancelAfterChunks === undefined ? undefined : new AbortController();
    const signal = cancel && stop ? AbortSignal.any([stop, cancel.signal]) : stop;
    if (this.#options.stream || cancel) {
      let chunks = 0;
      for await (const update of this.#engine.stream(prompt, { signal })) {
        result = update.result;
        if (++chunks === cancelAfterChunks) cancel?.abort();
      }
    } else {
      [result] = await this.#engine.generate(prompt, { signal });
    }
    if (!result) throw new Error("The engine ended the request with no result.");
    return { result, isCancelled: result.finishReason === "aborted" && cancel?.signal.aborted };
  }
}
