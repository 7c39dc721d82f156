import type { Dataset } from "../datasets/dataset.ts";
import { counted, grouped } from "../words.ts";
import { type PlannedWorkload, workloadFrom } from "./plan.ts";
import { sampledWorkload } from "./sampled.ts";
import { syntheticWorkload } from "./synthetic.ts";
import type { WorkloadOptions } from "./types.ts";

/** The requests of a run. Cache busting aside, they are the same for the same dataset, tokenizer and options. */
export async function buildWorkload(dataset: Dataset, options: WorkloadOptions): Promise<PlannedWorkload> {
  const plan = dataset.kind === "file" ? await sampledWorkload(dataset, options) : syntheticWorkload(dataset, options);
  const { repeatedPrompts, count, notices } = plan.facts;
  if (repeatedPrompts > 0) {
    notices.push(`An earlier prompt is repeated in ${counted(repeatedPrompts, "request")} of ${grouped(count)}.`);
  }
  return workloadFrom(plan);
}
