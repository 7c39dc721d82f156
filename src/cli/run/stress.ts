import { DEFAULT_DATASET } from "../../bench/datasets/dataset.ts";
import type { StressFlags } from "../stress.ts";
import { runAndReport } from "./runs.ts";
import { openServer } from "./server-subject.ts";

export function runStress(flags: StressFlags): Promise<number> {
  return runAndReport(flags, flags.dataset ?? DEFAULT_DATASET, (display) => openServer(flags, display));
}
