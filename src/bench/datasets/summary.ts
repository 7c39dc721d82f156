import { counted, grouped, type Row } from "../words.ts";
import { type Api, type Conversation, DEFAULT_OUTPUT_TOKENS } from "./conversation.ts";

const PREVIEW_CHARACTERS = 80;

const OUTPUTS = {
  stated: "the record's own limit",
  answered: "as long as the record's answer",
  neither: `${DEFAULT_OUTPUT_TOKENS} tokens`,
};

function preview(text: string): string {
  const start = Array.from(text.slice(0, 2 * PREVIEW_CHARACTERS))
    .slice(0, PREVIEW_CHARACTERS)
    .join("");
  return `${JSON.stringify(start)}${start.length < text.length ? "..." : ""}`;
}

/** What a file's prompts will make as requests. */
export class PromptSummary {
  readonly apis = new Set<Api>();
  readonly #outputs = { stated: 0, answered: 0, neither: 0 };
  #first: string | undefined;
  #withHistory = 0;
  #multiTurn = 0;
  #mostTurns = 0;

  add({ history, turns }: Conversation): void {
    const [{ prompt, answer, outputTokens }] = turns;
    this.#first ??= preview(prompt);
    if (outputTokens !== undefined) this.#outputs.stated++;
    else this.#outputs[answer === undefined ? "neither" : "answered"]++;
    if (history.length > 0) this.#withHistory++;
    if (turns.length > 1) this.#multiTurn++;
    this.#mostTurns = Math.max(this.#mostTurns, turns.length);
  }

  rows(): Row[] {
    if (this.#first === undefined) return [];
    const kinds = (Object.keys(OUTPUTS) as (keyof typeof OUTPUTS)[]).filter((kind) => this.#outputs[kind] > 0);
    const outputs = kinds.map(
      (kind) => OUTPUTS[kind] + (kinds.length > 1 ? ` in ${grouped(this.#outputs[kind])}` : ""),
    );
    const rows: Row[] = [
      ["First", this.#first],
      ["Output", outputs.join("; ")],
    ];
    if (this.#withHistory > 0) {
      rows.push([
        "History",
        `a system or earlier message goes before the prompt in ${counted(this.#withHistory, "record")}`,
      ]);
    }
    if (this.#multiTurn > 0) {
      const turns = `up to ${this.#mostTurns}, with more than one in ${counted(this.#multiTurn, "record")}`;
      rows.push(["Turns", `${turns}; --turns sends more than the first`]);
    }
    return rows;
  }
}
