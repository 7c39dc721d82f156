import { counted, grouped, type Row } from "../words.ts";
import { type Conversation, DEFAULT_OUTPUT_TOKENS } from "./conversation.ts";
import type { Arrival } from "./trace.ts";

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

/** What load a trace puts on a server. */
export class TraceSummary {
  /** No row has an earlier time than the row before it. */
  isOrdered = true;
  readonly #lengths = { inputTokens: { sum: 0, max: 0 }, outputTokens: { sum: 0, max: 0 } };
  #count = 0;
  #withBlocks = 0;
  firstMs = Number.POSITIVE_INFINITY;
  lastMs = Number.NEGATIVE_INFINITY;

  add(arrival: Arrival): void {
    this.#count++;
    if (arrival.blockIds.length > 0) this.#withBlocks++;
    this.isOrdered &&= arrival.timeMs >= this.lastMs;
    this.firstMs = Math.min(this.firstMs, arrival.timeMs);
    this.lastMs = Math.max(this.lastMs, arrival.timeMs);
    for (const name of ["inputTokens", "outputTokens"] as const) {
      this.#lengths[name].sum += arrival[name];
      this.#lengths[name].max = Math.max(this.#lengths[name].max, arrival[name]);
    }
  }

  rows(): Row[] {
    if (this.#count === 0) return [];
    const spanS = (this.lastMs - this.firstMs) / 1000;
    const rate = Number(((this.#count - 1) / spanS).toPrecision(3));
    const arrivals = spanS > 0 ? `over ${grouped(spanS, 1)} s, ${rate} a second; --speed scales that` : "all at once";
    const tokens = ({ sum, max }: { sum: number; max: number }) =>
      `${grouped(sum / this.#count)} tokens on average, ${grouped(max)} at most`;
    return [
      ["Arrivals", arrivals + (this.isOrdered ? "" : " (rows are out of order, and are replayed by their times)")],
      [
        "Input",
        `${tokens(this.#lengths.inputTokens)}, made up${this.#withBlocks > 0 ? " to share prefixes as hash_ids say" : ""}`,
      ],
      ["Output", tokens(this.#lengths.outputTokens)],
    ];
  }
}
