import type { Engine } from "./engine.ts";
import { type PreparedEngine, prepareEngine } from "./loader.ts";
import { onAbort } from "./on-abort.ts";
import { checkOptions } from "./options.ts";
import type { Pipeline, PipelineOptions } from "./types.ts";

function toPipeline(engine: Engine, { close }: PreparedEngine): Pipeline {
  const { backend, device, whyNotCuda } = engine.info;
  return {
    backend,
    device,
    whyNotCuda,
    generate: (prompts, options) => engine.generate(prompts, options),
    stream: (prompts, options) => engine.stream(prompts, options),
    countTokens: (prompt, options) => engine.countTokens(prompt, options),
    close,
  };
}

async function load(model: string, options: PipelineOptions): Promise<Pipeline> {
  const prepared = await prepareEngine(model, options);
  try {
    options.signal?.throwIfAborted();
    return toPipeline(await prepared.start(), prepared);
  } catch (error) {
    await prepared.close();
    throw error;
  }
}

/** Loads a model from a Hugging Face folder or a hub id. A bad model or option throws an `InputError`. */
export async function pipeline(model: string, options: PipelineOptions = {}): Promise<Pipeline> {
  checkOptions(options);
  const { signal, onProgress } = options;
  if (!signal) return load(model, options);
  signal.throwIfAborted();
  // Downloading, building and loading each stop, and clean up, when their progress listener throws.
  const loading = load(model, {
    ...options,
    onProgress(progress) {
      signal.throwIfAborted();
      onProgress?.(progress);
    },
  });
  return new Promise((resolve, reject) => {
    const unwatch = onAbort(signal, () => reject(signal.reason));
    loading
      .then((loaded) => (signal.aborted ? loaded.close() : resolve(loaded)))
      .catch(reject)
      .finally(unwatch);
  });
}
