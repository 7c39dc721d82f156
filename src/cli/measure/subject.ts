import type { Dataset } from "../../bench/datasets/dataset.ts";
import type { RunHooks } from "../../bench/load/hooks.ts";
import type { LoadPlan } from "../../bench/load/plan.ts";
import type { RunIdentity } from "../../bench/record.ts";
import type { Circumstances } from "../../bench/report/findings/evidence.ts";
import type { Report } from "../../bench/report/report.ts";
import type { Row } from "../../bench/words.ts";
import type { PlannedWorkload } from "../../bench/workload/plan.ts";
import type { WorkloadOptions } from "../../bench/workload/types.ts";
import type { LoadFlags } from "../flags/load.ts";
import type { ResultFlags } from "../flags/results.ts";

export type StageFlags = LoadFlags & Pick<ResultFlags, "slo">;

/** A server or a model, with the dataset to send it. `measure` takes one, any number of times. */
export interface Subject {
  dataset: Dataset;
  /** Where neither a flag nor a schedule sets it. */
  defaultConcurrency: number;
  /** What the subject needs of its prompts, and what the dataset's flags ask. */
  workloadOptions(load: LoadFlags): WorkloadOptions;
  /** Does the slow work before one run, or refuses it. */
  stage(workload: PlannedWorkload, plan: LoadPlan, load: StageFlags): Promise<Stage>;
  close(): Promise<void>;
}

/** A subject that is ready for one run. */
export interface Stage extends Pick<Circumstances, "server"> {
  model: string;
  /** The report's first rows. */
  heading: Row[];
  /** Follows the description of the load. */
  loadNote?: string;
  settings: object;
  run(hooks: RunHooks): Promise<Ran>;
  /** What the subject is doing, `seconds` into the run. */
  activity(seconds: number): Promise<string>;
}

/** What a subject knows of a run, beyond its records. */
export interface Ran {
  identity: RunIdentity;
  circumstances: Circumstances;
  /** The subject's own counts, for the text and for `--json`. */
  counts?(report: Report): { rows: Row[]; context: object };
}
