import { runAndReport } from "../measure/runs.ts";
import { openServer } from "../measure/server-subject.ts";
import type { StressFlags } from "../stress.ts";

export function runStress(flags: StressFlags): Promise<number> {
  return runAndReport(flags, flags.dataset, (display) => openServer(flags, display));
}
