import { joined, type Source, turnSpecAt } from "./sources.ts";
import type { TurnSpec } from "./turn-spec.ts";
import type { BenchPrompt, BenchRequest, PreviousResponse, PromptForm, Workload, WorkloadFacts } from "./types.ts";

/** All that a workload's requests are made from, as plain data that can be posted to a worker thread. */
export interface WorkloadPlan {
  facts: WorkloadFacts;
  form: PromptForm;
  source: Source;
}

export interface PlannedWorkload extends Workload {
  plan: WorkloadPlan;
}

/** Between the turns of a conversation that is sent as one text. */
export const TURN_BREAK = "\n\n";

function continued(prompt: BenchPrompt, answer: PreviousResponse, { content }: TurnSpec): BenchPrompt {
  if (typeof prompt === "string") return `${prompt}${answer.text}${TURN_BREAK}${content}`;
  if (Array.isArray(prompt)) {
    return [...prompt, { role: "assistant", content: answer.text }, { role: "user", content: content as string }];
  }
  if (!answer.tokenIds) throw new Error("A conversation of token ids needs the ids of each answer.");
  return joined(prompt as Int32Array, answer.tokenIds, content as Int32Array);
}

/** Any thread gets the very same requests from the same plan. */
export function workloadFrom(plan: WorkloadPlan): PlannedWorkload {
  const { facts, form, source } = plan;
  const firstTurn = (index: number): BenchRequest => {
    const { history = [], content, ...rest } = turnSpecAt(source, index, 0) as TurnSpec;
    const prompt = form === "messages" ? [...history, { role: "user", content: content as string }] : content;
    return { index, turn: 0, prompt, ...rest };
  };
  return {
    ...facts,
    plan,
    requestAt: firstTurn,
    warmUpAt: (index) => firstTurn(-1 - index),
    nextTurn({ index, turn, prompt, inputTokens }, answer) {
      const next = facts.multiTurn && index >= 0 ? turnSpecAt(source, index, turn + 1) : undefined;
      return (
        next && {
          index,
          turn: turn + 1,
          prompt: continued(prompt, answer, next),
          inputTokens: inputTokens + answer.outputTokens + next.inputTokens,
          outputTokens: next.outputTokens,
        }
      );
    },
  };
}
