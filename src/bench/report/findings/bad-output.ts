import type { RequestRecord } from "../../record.ts";
import { counted, grouped, printable } from "../../words.ts";
import type { Detector, Evidence } from "./evidence.ts";

export const CHECKED_OUTPUTS = { toolCalls: "tool call", jsonAnswers: "JSON answer" };
type Output = keyof typeof CHECKED_OUTPUTS;

const ADVICE: Record<Output, string> = {
  toolCalls: "Check the server's tool call parser and chat template. Strict tools are decoded under their schemas.",
  jsonAnswers: "The server seems not to enforce the response format, so the run lacks the cost of structured output.",
};
const MAX_PROBLEM_LENGTH = 200;

/** Tool calls and JSON answers that break their schemas. */
export class BadOutputs implements Detector {
  /** The earliest in the workload, so that the order of the records does not matter. */
  readonly #examples: Partial<Record<Output, { index: number; problem: string }>> = {};

  add(record: RequestRecord): void {
    if (record.outcome !== "completed") return;
    for (const output of Object.keys(ADVICE) as Output[]) {
      const problem = record[output]?.problem;
      if (problem !== undefined && record.index < (this.#examples[output]?.index ?? Number.POSITIVE_INFINITY))
        this.#examples[output] = { index: record.index, problem };
    }
  }

  badOutput({ metrics }: Evidence): string | undefined {
    const lines = (Object.keys(ADVICE) as Output[]).flatMap((output) => {
      const { matched = 0, mismatched = 0 } = metrics[output] ?? {};
      if (mismatched === 0) return [];
      const example = this.#examples[output];
      const detail = example ? ` (request ${example.index}: ${printable(example.problem, MAX_PROBLEM_LENGTH)})` : "";
      const share = `${grouped(mismatched)} of ${counted(matched + mismatched, CHECKED_OUTPUTS[output])}`;
      return `${share} did not match the schema${detail}. ${ADVICE[output]}`;
    });
    return lines.length > 0 ? lines.join("\n") : undefined;
  }
}
