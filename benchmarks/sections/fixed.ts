import { existsSync, renameSync } from "node:fs";
import { packagePath } from "../../src/paths.ts";
import { runPeer } from "../../test/peers/run.ts";
import { BATCH, CASES, type Case, PREFILL, SINGLE } from "../cases.ts";
import { contest } from "../contest.ts";
import { limitsOf } from "../limits.ts";
import { outputPath } from "../output.ts";
import { bestSetting } from "../settings.ts";
import type { Table } from "../table.ts";
import { engineNames, type Section, type Setup } from "./section.ts";

async function againstLimits({ subject, rounds, engines }: Setup, cases: Case[]): Promise<Table> {
  const [entrants, limits] = [await engines(subject), await limitsOf(subject)];
  return {
    title: `${subject.name}, tokens a second`,
    columns: engineNames(entrants),
    rows: await contest(entrants, cases, rounds, limits),
    better: "higher",
    notes: [limits.describe()],
  };
}

export const fixed: Section = (setup) => againstLimits(setup, CASES);

/** This and the next take the peers minutes, so they have one round. */
export const long: Section = (setup) =>
  againstLimits({ ...setup, rounds: 1 }, [
    { batch: 1, input: 8000, output: 64, metrics: { prefill: "Prefill, 8,000 tokens", decode: "Decode after them" } },
  ]);

/** Speed does not depend on the weights' values. The answers are shorter, to save time. */
export const larger: Section = async (setup) => {
  const name = "Llama-3.2-1B";
  const folder = outputPath(name);
  if (!existsSync(folder)) {
    const script = packagePath("benchmarks/engines/python/write_1b.py");
    await runPeer("transformers", "python", [script, setup.subject.folder, `${folder}.part`]);
    renameSync(`${folder}.part`, folder);
  }
  // Trying every setting at this size would take an hour, so the smaller model's trials stand.
  for (const engine of await setup.engines()) await bestSetting(engine, {});
  const subject = { ...setup.subject, name, folder };
  const engines = async () => (await setup.engines(subject)).map((each) => ({ ...each, model: setup.subject.name }));
  const cases = [PREFILL, { ...BATCH, input: 16, output: 16 }, { ...SINGLE, output: 16 }];
  return againstLimits({ ...setup, subject, engines, rounds: 1 }, cases);
};
