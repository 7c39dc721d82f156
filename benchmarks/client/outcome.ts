/** The tokenizer that the other tools make their prompts with. The mock has none. */
export const TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct";

export interface Outcome {
  /** The first row is the header. */
  table?: string[][];
  checks: { target: string; met: boolean }[];
}

export function outcomeText({ table: [header, ...body] = [], checks }: Outcome): string {
  const table = header ? [header, header.map(() => "---"), ...body].map((cells) => `| ${cells.join(" | ")} |\n`) : [];
  return [...table, ...checks.map(({ target, met }) => `${met ? "met" : "MISSED"}: ${target}\n`)].join("");
}
