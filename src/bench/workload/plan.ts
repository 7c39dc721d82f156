import { isObject, tryParseJson } from "../../json.ts";
import type { Api, PromptForm } from "../apis.ts";
import { API_FORMS } from "../apis.ts";
import type { Inputs, Message } from "../datasets/conversation.ts";
import { toMessages } from "../datasets/messages.ts";
import { addQuery, batchInputs } from "./inputs.ts";
import { estimateTokens, TURN_BREAK, toolsText } from "./prompt-text.ts";
import { type Source, turnSpecAt } from "./sources.ts";
import { concatIds } from "./synthetic-prompt.ts";
import { traceSteps } from "./trace-source.ts";
import type { BenchPrompt, BenchRequest, PreviousResponse, TurnSpec, Workload, WorkloadFacts } from "./types.ts";

/** All that a workload's requests are made from, as plain data that can be posted to a worker thread. */
export interface WorkloadPlan {
  facts: WorkloadFacts;
  form: PromptForm;
  /** The target's API. */
  api?: Api | undefined;
  source: Source;
}

export interface PlannedWorkload extends Workload {
  plan: WorkloadPlan;
}

/**
 * The server's answer, for the history. Servers refuse a tool call that was cut off or has no result, so the first
 * is left out, and the second gets an empty result.
 */
function answerMessages({ text, message }: PreviousResponse): Message[] {
  const calls = (Array.isArray(message?.tool_calls) ? message.tool_calls : []).filter((call) =>
    isObject(tryParseJson(`${call?.function?.arguments}`)),
  );
  if (calls.length === 0) return [{ role: "assistant", content: text }];
  const results = calls.map(({ id }) => ({ role: "tool", tool_call_id: id, content: "{}" }));
  return [{ role: "assistant", content: text || null, tool_calls: calls }, ...results];
}

function continuePrompt(prompt: BenchPrompt, answer: PreviousResponse | undefined, content: BenchPrompt): BenchPrompt {
  if (typeof prompt === "string") return `${prompt}${answer?.text ?? ""}${TURN_BREAK}${content}`;
  if (Array.isArray(prompt))
    return [...prompt, ...(answer ? answerMessages(answer) : []), ...toMessages(content as Message[])];
  if (answer && !answer.tokenIds) throw new Error("A conversation of token ids needs the ids of each answer.");
  return concatIds(prompt as Int32Array, answer?.tokenIds ?? [], content as Int32Array);
}

/** A template's own words about tools, and tools that are too short to be tagged. */
const TOOL_TEMPLATE_TOKENS = 400;
/** A query may have this many times the tokens that its characters suggest. */
const MOST_OF_ESTIMATE = 1.5;

function countMayHit({ content, fields, mayHitTokens = 0 }: TurnSpec): number {
  // A reranker reads the same query before each document.
  const { query = "", inputs = [] } = content as Partial<Inputs>;
  const queries = Math.ceil(MOST_OF_ESTIMATE * estimateTokens(query)) * inputs.length;
  return mayHitTokens + queries + (toolsText(fields) ? TOOL_TEMPLATE_TOKENS : 0);
}

/** Any thread gets the very same requests from the same plan. */
export function workloadFrom(plan: WorkloadPlan): PlannedWorkload {
  const { facts, form, api, source } = plan;

  /** The request whose whole prompt is the turn's content. */
  function toRequest(index: number, turn: number, given: TurnSpec): BenchRequest {
    let turnSpec = given;
    if (form === "inputs" && given.api === undefined) {
      turnSpec = api === "rerank" ? addQuery(batchInputs([given])) : batchInputs([given]);
    }
    const { content, standsAlone: _, followsToolCall: __, ...rest } = turnSpec;
    const isChat = rest.api === undefined ? form === "messages" : API_FORMS[rest.api] === "messages";
    const prompt = isChat ? toMessages(content as Message[]) : content;
    const mayHitTokens = countMayHit(turnSpec);
    return { index, turn, prompt, ...rest, ...(mayHitTokens > 0 && { mayHitTokens }) };
  }
  const firstTurn = (index: number) => toRequest(index, 0, turnSpecAt(source, index, 0) as TurnSpec);

  return {
    ...facts,
    plan,
    requestAt: firstTurn,
    warmUpAt: (index) => firstTurn(-1 - index),
    stepsAt(index) {
      const steps = source.kind === "trace" ? traceSteps(source, index) : undefined;
      return steps?.map(({ turn, spec, ...step }) => ({ ...step, request: () => toRequest(index, turn, spec()) }));
    },
    nextTurn({ index, turn, prompt, inputTokens }, given) {
      const next = facts.multiTurn && index >= 0 ? turnSpecAt(source, index, turn + 1) : undefined;
      if (!next) return undefined;
      const request = toRequest(index, turn + 1, next);
      if (next.standsAlone || form === "inputs") return request;
      const answer = next.followsToolCall ? undefined : given;
      const answerTokens = answer ? Math.max(0, answer.outputTokens - (answer.reasoningTokens ?? 0)) : 0;
      return {
        ...request,
        prompt: continuePrompt(prompt, answer, next.content),
        inputTokens: inputTokens + answerTokens + next.inputTokens,
        cacheableTokens: inputTokens,
      };
    },
  };
}
