import { openDataset } from "../src/bench/datasets/dataset.ts";
import { buildWorkload } from "../src/bench/workload/workload.ts";
import { prepareEngine } from "../src/engine/loader.ts";
import type { IdsRequest } from "./cases.ts";

/** The requests that `llmbench throughput` samples from the dataset. */
export async function sampleRequests(model: string, dataset: string, count: number): Promise<IdsRequest[]> {
  const prepared = await prepareEngine(model, { backend: "cpu" });
  try {
    const workload = await buildWorkload(await openDataset(dataset), {
      ...prepared,
      tokenizer: await prepared.tokenizer,
      count,
    });
    return Array.from({ length: workload.count }, (_, index) => {
      const { prompt, outputTokens } = workload.requestAt(index);
      return { promptIds: [...(prompt as Int32Array)], outputTokens };
    });
  } finally {
    await prepared.close();
  }
}
