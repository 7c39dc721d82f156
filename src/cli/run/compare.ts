import { compareRuns } from "../../bench/compare/compare.ts";
import { filesOf, readRuns } from "../../bench/compare/runs.ts";
import type { CompareFlags } from "../compare.ts";
import { gateOptionsOf } from "../flags/gate.ts";
import { CompareOutputs } from "../output/comparison.ts";

export function compareSaved(baselinePath: string | undefined, candidatePath: string, flags: CompareFlags): number {
  const inputs = [baselinePath ?? [], candidatePath].flat().flatMap(filesOf);
  const outputs = new CompareOutputs(flags, Object.fromEntries(inputs.map((path) => [`the result ${path}`, path])));
  const baseline = baselinePath === undefined ? undefined : readRuns(baselinePath);
  const candidate = readRuns(candidatePath);
  return outputs.finish(compareRuns(baseline, candidate, gateOptionsOf(flags)), candidate.runs);
}
