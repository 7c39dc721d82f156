// Metrics that only some workloads have. Each is absent from a run that has no such requests.
import type { RequestRecord, SchemaCheck } from "../record.ts";
import { Breakdown, type GroupMetrics } from "./breakdown.ts";
import type { RequestLatencies } from "./latencies.ts";
import { type Distribution, Samples } from "./samples.ts";

export type SchemaCounts = Required<Omit<SchemaCheck, "problem">>;

export interface TrafficMetrics {
  /** How many texts were embedded or reranked. */
  inputs?: number;
  inputsPerS?: number;
  images?: number;
  /** `unanswered` counts the responses that ended while they were still reasoning. */
  reasoning?: { tokens: number; answerTokens: number; unanswered: number };
  firstAnswerMs?: Distribution;
  firstToolCallMs?: Distribution;
  toolCalls?: SchemaCounts;
  jsonAnswers?: SchemaCounts;
  byTurn?: GroupMetrics[];
  /** Given where the dataset's records name several models. */
  byModel?: GroupMetrics[];
}

/** Later turns are grouped into ranges that double, so that a session of any length gives a short table. */
const SEPARATE_TURNS = 8;

function groupByTurn({ turn = 0, agent }: RequestRecord): { name: string; order: number } {
  if (agent !== undefined) return { name: "subagents", order: Number.POSITIVE_INFINITY };
  if (turn < SEPARATE_TURNS) return { name: String(turn + 1), order: turn };
  const before = 2 ** Math.floor(Math.log2(turn));
  return { name: `${before + 1}-${2 * before}`, order: before };
}

function addCheck(total: SchemaCounts | undefined, check: SchemaCheck | undefined): SchemaCounts | undefined {
  if (!check) return total;
  const sum = total ?? { matched: 0, mismatched: 0, cutOff: 0, unchecked: 0 };
  for (const key of Object.keys(sum) as (keyof SchemaCounts)[]) sum[key] += check[key] ?? 0;
  return sum;
}

export class TrafficAccumulator {
  readonly #firstAnswer = new Samples();
  readonly #firstToolCall = new Samples();
  readonly #turns = new Breakdown();
  readonly #models = new Breakdown();
  readonly #reasoning = { tokens: 0, answerTokens: 0, unanswered: 0 };
  #hasReasoning = false;
  #inputs = 0;
  #images = 0;
  #toolCalls: SchemaCounts | undefined;
  #jsonAnswers: SchemaCounts | undefined;

  /** Adds a completed request. */
  add(record: RequestRecord, latencies: RequestLatencies): void {
    const { dueMs, inputs = 0, images = 0, firstToolCallMs, turn, agent, model = "" } = record;
    this.#inputs += inputs;
    this.#images += images;
    this.#addReasoning(record, latencies.ttftMs);
    if (firstToolCallMs !== undefined) this.#firstToolCall.add(firstToolCallMs - dueMs);
    this.#toolCalls = addCheck(this.#toolCalls, record.toolCalls);
    this.#jsonAnswers = addCheck(this.#jsonAnswers, record.jsonAnswers);
    if ((turn ?? agent) !== undefined) this.#turns.add(groupByTurn(record), record, latencies);
    this.#models.add({ name: model, order: 0 }, record, latencies);
  }

  metrics(durationS: number): TrafficMetrics {
    const several = (groups: GroupMetrics[]) => (groups.length > 1 ? groups : undefined);
    const metrics = {
      inputs: this.#inputs || undefined,
      inputsPerS: this.#inputs > 0 && durationS > 0 ? this.#inputs / durationS : undefined,
      images: this.#images || undefined,
      reasoning: this.#hasReasoning ? { ...this.#reasoning } : undefined,
      firstAnswerMs: (this.#hasReasoning && this.#firstAnswer.distribution()) || undefined,
      firstToolCallMs: this.#firstToolCall.distribution() ?? undefined,
      toolCalls: this.#toolCalls && { ...this.#toolCalls },
      jsonAnswers: this.#jsonAnswers && { ...this.#jsonAnswers },
      byTurn: several(this.#turns.metrics()),
      byModel: several(this.#models.metrics()),
    };
    return Object.fromEntries(Object.entries(metrics).filter(([, value]) => value !== undefined));
  }

  #addReasoning(record: RequestRecord, ttftMs: number | undefined): void {
    const { dueMs, firstAnswerMs, outputTokens, hiddenTokens = 0, reasoningTokens = hiddenTokens } = record;
    this.#hasReasoning ||= reasoningTokens > 0 || firstAnswerMs !== undefined;
    this.#reasoning.tokens += reasoningTokens;
    this.#reasoning.answerTokens += Math.max(0, outputTokens - reasoningTokens);
    if (firstAnswerMs === null) this.#reasoning.unanswered++;
    // Where no reasoning was streamed, the first token was the answer's.
    else if (ttftMs !== undefined) this.#firstAnswer.add(firstAnswerMs === undefined ? ttftMs : firstAnswerMs - dueMs);
  }
}
