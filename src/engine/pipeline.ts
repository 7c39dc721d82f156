import { prepareEngine } from "./loader.ts";
import type { Pipeline, PipelineOptions } from "./types.ts";

/** Loads a model from a Hugging Face folder or a hub id. A bad model or option throws an `InputError`. */
export async function pipeline(model: string, options: PipelineOptions = {}): Promise<Pipeline> {
  const prepared = await prepareEngine(model, options);
  try {
    const engine = await prepared.start();
    const { backend, device, whyNotCuda } = engine.info;
    return {
      backend,
      device,
      whyNotCuda,
      generate: (prompts, callOptions) => engine.generate(prompts, callOptions),
      stream: (prompts, callOptions) => engine.stream(prompts, callOptions),
      close: prepared.close,
    };
  } catch (error) {
    await prepared.close();
    throw error;
  }
}
