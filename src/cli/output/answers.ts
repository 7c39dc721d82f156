import type { Choice, Result, Update } from "../../engine/types.ts";
import { log } from "../log.ts";

/** Prints in order: the earliest open answer as it streams, and the others when their turn comes. */
export async function printInOrder(
  updates: AsyncIterable<Update>,
  [prompts, answersEach]: [number, number],
  out: NodeJS.WriteStream,
): Promise<Result[]> {
  const results: Result[] = [];
  const count = prompts * answersEach;
  const promptOf = (answer: number) => Math.floor(answer / answersEach);
  const label = (answer: number) => `${promptOf(answer) + 1}${answersEach > 1 ? `.${(answer % answersEach) + 1}` : ""}`;
  const heading = (answer: number) => `${answer > 0 ? "\n" : ""}[${label(answer)}] `;
  const unprinted = Array.from({ length: count }, (_, answer) => (count > 1 ? heading(answer) : ""));
  let current = 0;
  for await (const { index, choice = 0, text, result } of updates) {
    unprinted[index * answersEach + choice] += text;
    if (result) results[index] = result;
    for (; current < count; current++) {
      out.write(unprinted[current] ?? "");
      unprinted[current] = "";
      const ended = results[promptOf(current)];
      if (!ended) break;
      const { text, error } = ended.choices?.[current % answersEach] ?? ended;
      if (count > 1 || text !== "") out.write("\n");
      if (error !== undefined) log.error(`Prompt ${label(current)} failed: ${error}`);
    }
  }
  return results;
}

function savedFields({ text, tokenIds, finishReason, error, logprobs, score }: Choice) {
  return { text, tokenIds, finishReason, error, logprobs, score };
}

/** A result as `generate --json` saves it. */
export function savedResult(result: Result | undefined) {
  // Ctrl-C can come before a prompt was even read.
  if (!result) return { text: "", tokenIds: [], finishReason: "aborted" };
  return { ...savedFields(result), choices: result.choices?.map(savedFields) };
}
