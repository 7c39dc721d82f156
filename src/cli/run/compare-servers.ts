// The A/B mode: two servers take turns, in the order ABBA, so that drift hits both alike.
import { join } from "node:path";
import { compareRuns, refuseLacking } from "../../bench/compare/compare.ts";
import { refuseUnlike } from "../../bench/compare/likeness.ts";
import { type Runs, runOf } from "../../bench/compare/runs.ts";
import { throughputText } from "../../bench/report/text.ts";
import { publicUrl } from "../../bench/targets/secrets.ts";
import { messageOf } from "../../errors.ts";
import type { AbFlags } from "../compare.ts";
import { EXIT } from "../exit.ts";
import { gateOptionsOf } from "../flags/gate.ts";
import { log } from "../log.ts";
import { endpointOf } from "../measure/endpoint.ts";
import { checkLoadFlags } from "../measure/load-plan.ts";
import { measure } from "../measure/measure.ts";
import { openServer, type ServerSubjectFlags } from "../measure/server-subject.ts";
import type { Subject } from "../measure/subject.ts";
import { CompareOutputs } from "../output/comparison.ts";
import { jsonText, OutputFile } from "../output/file.ts";
import { jsonOf } from "../output/runs.ts";
import { emptyFolder } from "../output/saving.ts";
import { type ProgressDisplay, withProgress } from "../progress-display.ts";

interface Side extends Runs {
  role: "baseline" | "candidate";
  flags: ServerSubjectFlags;
  folder: string | undefined;
  subject?: Subject;
}

function sideOf(role: Side["role"], url: string, shared: AbFlags): Side {
  const flags = { ...shared, url, model: (role === "candidate" && shared.candidateModel) || shared.model };
  const name = publicUrl(endpointOf(flags).url);
  const folder = shared.save === undefined ? undefined : emptyFolder("--save", join(shared.save, role));
  return { role, name, flags, folder, runs: [] };
}

async function open(side: Side, display: ProgressDisplay): Promise<void> {
  side.subject = await openServer(side.flags, display).catch((error: unknown) => {
    if (error instanceof Error) error.message = `The ${side.role}, ${side.name}: ${error.message}`;
    throw error;
  });
}

/** Stops at the first run that could not be compared, rather than after the last. */
async function takeTurns(sides: Side[], flags: AbFlags, outputs: CompareOutputs, display: ProgressDisplay) {
  for (let turn = 1; turn <= flags.runs; turn++) {
    for (const { role, subject, folder, runs } of turn % 2 === 1 ? sides : sides.toReversed()) {
      const result = jsonOf(await measure(subject as Subject, flags, { display }));
      if (result.interrupted) return;
      const file = folder === undefined ? undefined : new OutputFile("--save", join(folder, `${turn}.json`));
      outputs.saver.attempt(file, (to) => to.replace(jsonText(result)));
      log.info(`Run ${turn} of ${flags.runs}, ${role}: ${throughputText(result)}, ${result.verdict}`);

      const run = runOf(result, `run ${turn} of the ${role}`);
      try {
        refuseUnlike([...sides.flatMap((side) => side.runs.slice(0, 1)), run], flags.strict ?? false);
      } catch (error) {
        // A run that went wrong is a failure, not bad usage.
        throw result.verdict === "valid" ? error : new Error(messageOf(error));
      }
      refuseLacking([run], gateOptionsOf(flags));
      runs.push(run);
    }
  }
}

export function compareServers(urls: [string, string], flags: AbFlags): Promise<number> {
  checkLoadFlags(flags);
  const outputs = new CompareOutputs(flags, { "the dataset": flags.dataset });
  const [baseline, candidate] = [sideOf("baseline", urls[0], flags), sideOf("candidate", urls[1], flags)];
  const sides = [baseline, candidate];
  return withProgress(async (display) => {
    try {
      for (const side of sides) await open(side, display);
      await takeTurns(sides, flags, outputs, display);
    } finally {
      await Promise.all(sides.map(({ subject }) => subject?.close()));
    }
    const pairs = Math.min(baseline.runs.length, candidate.runs.length);
    if (pairs < flags.runs) log.warn(`Interrupted, with ${pairs} of ${flags.runs} runs a side made.`);
    if (pairs === 0) return EXIT.interrupted;
    for (const { runs } of sides) runs.length = pairs;
    const status = outputs.finish(compareRuns(baseline, candidate, gateOptionsOf(flags)), candidate.runs);
    return pairs < flags.runs ? EXIT.interrupted : status;
  });
}
