import { FileLimitError } from "../../bench/open-files.ts";
import { reportOf } from "../../bench/report/report.ts";
import type { LoadFlags, RunsFlags } from "../flags/load.ts";
import type { ResultFlags } from "../flags/results.ts";
import { jsonText, optionalOutput } from "../output/file.ts";
import { RunOutputs, type RunResult } from "../output/runs.ts";
import { type ProgressDisplay, withProgress } from "../progress-display.ts";
import { checkLoadFlags } from "./load-plan.ts";
import { measure } from "./measure.ts";
import type { Subject } from "./subject.ts";

/** Nothing ran, but scripts look for a finding's code in the JSON. */
function saveRefusal({ fileLimit }: FileLimitError, { json, maxErrorRate }: ResultFlags): void {
  optionalOutput("--json", json)?.replace(jsonText(reportOf([], { maxErrorRate, fileLimit, interrupted: false })));
}

/** Measures a subject `--runs` times, prints and saves the results, and gives the exit status. */
export function runAndReport(
  flags: LoadFlags & RunsFlags & ResultFlags,
  dataset: string | undefined,
  open: (display: ProgressDisplay) => Promise<Subject>,
): Promise<number> {
  checkLoadFlags(flags);
  const outputs = new RunOutputs(flags, { "the dataset": dataset });
  return withProgress(async (display) => {
    const subject = await open(display);
    const results: RunResult[] = [];
    try {
      while (results.length < flags.runs && !results.at(-1)?.report.interrupted) {
        const result = await measure(subject, flags, { display, outputs });
        results.push(result);
        outputs.save(result);
      }
    } catch (error) {
      if (results.length > 0) outputs.finish(results);
      else if (error instanceof FileLimitError) saveRefusal(error, flags);
      throw error;
    } finally {
      await subject.close();
    }
    return outputs.finish(results);
  });
}
