import { prepareEngine } from "../../src/engine/loader.ts";
import type { PipelineOptions } from "../../src/index.ts";
import { uniformAt } from "../../src/random.ts";
import { tinyModel } from "../support/tiny-model.ts";

/** The real engine on the smallest model. One thread, since tests run side by side. */
export async function tinyEngine(options: PipelineOptions = {}) {
  const prepared = await prepareEngine(tinyModel("llama3"), { threads: 1, ...options });
  const engine = await prepared.start();
  return { engine, pipe: engine, close: prepared.close };
}

export type TinyEngine = Awaited<ReturnType<typeof tinyEngine>>;

/** Ordinary tokens of that model. Prompts of one stream are prefixes of each other. */
export function tinyPrompt(stream: number, length: number): number[] {
  return Array.from({ length }, (_, index) => Math.floor(uniformAt(stream, index) * 480));
}
