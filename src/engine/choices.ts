import type { RequestResult, RequestUpdate } from "./result.ts";
import type { Choice } from "./types.ts";

/** Hears of one of a request's answers. Each answer has exactly one update with a result, its last. */
export type ChoiceListener = (update: RequestUpdate, choice: number) => void;

function padded({ promptTokens, cachedTokens, ...choice }: RequestResult, length: number, padId?: number): Choice {
  if (padId === undefined) return choice;
  return { ...choice, tokenIds: [...choice.tokenIds, ...Array(length - choice.tokenIds.length).fill(padId)] };
}

/** Marks updates with their answer, and holds the answers' results back to make one of them. */
export function gatherChoices(
  { choices: count, padId }: { choices: number; padId: number | undefined },
  listener: (update: RequestUpdate) => void,
): ChoiceListener {
  if (count === 1) return (update) => listener(update);
  const results: RequestResult[] = [];
  let open = count;
  return ({ result, ...update }, choice) => {
    if (result) results[choice] = result;
    if (!result || --open > 0) return listener({ ...update, choice });
    const longest = Math.max(...results.map(({ outputTokens }) => outputTokens));
    const choices = results.map((each) => padded(each, longest, padId));
    listener({ ...update, choice, result: { ...(results[0] as RequestResult), ...choices[0], choices } });
  };
}
