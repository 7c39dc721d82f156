import { BATCH, CASES, type Case, PREFILL, SINGLE } from "../cases.ts";
import { contest } from "../contest.ts";
import { limitsOf } from "../limits.ts";
import { withRandomModel } from "../random-models.ts";
import type { Table } from "../table.ts";
import { engineNames, type Section, type Setup } from "./section.ts";

export async function againstLimits({ subject, rounds, engines }: Setup, cases: Case[]): Promise<Table> {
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

export const long: Section = (setup) =>
  againstLimits(setup, [
    { batch: 1, input: 8000, output: 64, metrics: { prefill: "Prefill, 8,000 tokens", decode: "Decode after them" } },
  ]);

/** The answers are shorter, to save time. */
export const larger: Section = async (setup) => {
  const cases = [PREFILL, { ...BATCH, input: 16, output: 16 }, { ...SINGLE, output: 16 }];
  return againstLimits(await withRandomModel(setup, "Llama-3.2-1B"), cases);
};
