import { DEFAULT_DATASET } from "../../bench/datasets/dataset.ts";
import { runAndReport } from "../measure/runs.ts";
import { openServer } from "../measure/server-subject.ts";
import type { StressFlags } from "../stress.ts";

export function runStress(flags: StressFlags): Promise<number> {
  return runAndReport(flags, flags.dataset ?? DEFAULT_DATASET, (display) => openServer(flags, display));
}
