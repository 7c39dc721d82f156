import { openDataset } from "../src/bench/datasets/dataset.ts";
import { buildWorkload } from "../src/bench/workload/workload.ts";
import { prepareEngine } from "../src/engine/engine.ts";
import type { Setup } from "./cases.ts";

export async function sampleRequests({
  model,
  dataset,
  numPrompts: count,
}: Pick<Setup, "model" | "dataset"> & { numPrompts: number }): Promise<Setup["requests"]> {
  const prepared = await prepareEngine(model, { backend: "cpu" });
  try {
    const workload = await buildWorkload(await openDataset(dataset), { ...prepared, count });
    return Array.from({ length: workload.count }, (_, index) => {
      const { prompt, outputTokens } = workload.requestAt(index);
      return { promptIds: prompt as Int32Array, outputTokens };
    });
  } finally {
    await prepared.close();
  }
}
