import { InputError } from "../errors.ts";
import { Call } from "./call.ts";
import { describeValue } from "./describe-value.ts";
import type { Engine } from "./engine.ts";
import { prepareEngine } from "./loader.ts";
import { checkSettings } from "./settings.ts";
import type { CallOptions, Pipeline, PipelineOptions, Prompts, Result, Update } from "./types.ts";

/** Loads a model, from a Hugging Face folder or a hub id. Bad input is refused with an `InputError`. */
export async function pipeline(model: string, options: PipelineOptions = {}): Promise<Pipeline> {
  const prepared = await prepareEngine(model, options);
  try {
    return { ...pipelineOver(await prepared.start()), close: prepared.close };
  } catch (error) {
    await prepared.close();
    throw error;
  }
}

/**
 * The pipeline's calls on a running engine. Closing it closes the engine.
 * @internal So that the public types need none of Node's.
 */
export function pipelineOver(engine: Engine): Pipeline {
  const { vocabSize, hiddenSize } = engine.info;
  const limits = { vocabSize, hiddenSize, hasTokenizer: engine.tokenizer !== undefined };

  function call(prompts: Prompts, options: CallOptions, resultsOnly: boolean): AsyncIterable<Update> {
    engine.halted.throwIfAborted();
    if (typeof options !== "object" || options === null) {
      throw new InputError(`The settings must be an object, not ${describeValue(options)}.`);
    }
    const { signal, ...settings } = options;
    if (signal !== undefined && !(signal instanceof AbortSignal)) {
      throw new InputError(`signal must be an AbortSignal, not ${describeValue(signal)}.`);
    }
    return new Call(engine, { prompts, settings: checkSettings(settings, limits), signal, resultsOnly }).updates();
  }

  const { backend, device, whyNotCuda } = engine.info;
  return {
    backend,
    device,
    whyNotCuda,
    async generate(prompts, options = {}) {
      const results: Result[] = [];
      for await (const { index, result } of call(prompts, options, true)) results[index] = result as Result;
      return results;
    },
    stream: (prompts, options = {}) => call(prompts, options, false),
    close: () => engine.close(),
  };
}
