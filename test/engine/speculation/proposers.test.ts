import { expect, test } from "vitest";
import { NgramProposer } from "../../../src/engine/speculation/ngram-proposer.ts";
import type { Context, Draft } from "../../../src/engine/speculation/proposer.ts";
import { seededRandom } from "../../../src/random.ts";
import { compileFormat, isAllowed } from "../sampling/support.ts";

function propose(proposer: NgramProposer, context: Context, length: number) {
  const [tokenIds, probabilities] = [[], []];
  const add = (tokenId: number, probability: number) =>
    Math.max(tokenIds.push(tokenId), probabilities.push(probability)) < length;
  proposer.propose(proposer.catchUp([{ context, tokenIds, add } as unknown as Draft]));
  return { tokenIds, probabilities };
}

function continueText(text: string, length: number) {
  const tokens = Int32Array.from(Buffer.from(text));
  const { tokenIds, probabilities } = propose(new NgramProposer(), { tokens, length: tokens.length }, length);
  return { text: String.fromCharCode(...tokenIds), probabilities };
}

test.each([
  ["nothing, with nothing to go by", "abcd", ""],
  ["after a new token, what most often followed one", "a,b,c,def", ",d"],
  ["what followed before", "one two three; one t", "wo th"],
  ["the longest match, not the latest", "the cat sat. a hat fell. the cat ", "sat. "],
  ["a long match behind many short ones", `we say hello world${" lo,".repeat(40)}we say hello`, " worl"],
  ["the commonest of equal matches", "1ax2ax3ax4ay5a", "x"],
  ["a loop, past the end of the context", "xyababa", "babab"],
])("an n-gram draft is %s", (_, text, expected) => {
  expect(continueText(text, expected.length || 5).text).toBe(expected);
});

test("a longer match is trusted more", () => {
  const [short, long] = ["-b", "-aaaaaaab"].map((end) => continueText(`aaaaaaabc${end}`, 1).probabilities[0]);
  expect(short).toBeLessThan(0.4);
  expect(long).toBeGreaterThan(0.7);
});

test("a rejected draft token's sample is drafted when that token comes, and only for its own sequence", () => {
  const proposer = new NgramProposer();
  const tokens = Int32Array.from([1, 2, 3, 4, 1, 2, 5, 6, 7, 4]);
  const [context, other] = [5, 5].map((length) => ({ tokens, length }));
  for (const each of [context, other]) expect(propose(proposer, each, 3).tokenIds).toEqual([2, 3, 4]);
  proposer.observeRejected(context, 1, [30, 40]);
  // Nothing has followed 5 yet, but 30 was sampled for the next position.
  context.length = 7;
  expect(propose(proposer, context, 1).tokenIds).toEqual([30]);
  context.length = other.length = tokens.length;
  expect([context, other].map((each) => propose(proposer, each, 1).tokenIds)).toEqual([[40], [1]]);
});

test("an index that grows with its context finds what a search does, and reads only its new tokens", () => {
  const random = seededRandom(1);
  const tokens = Int32Array.from({ length: 20_000 }, () => Math.floor(7 * random()));
  const letters = tokens.join("");
  tokens.copyWithin(tokens.length - 20, 19_000, 19_020);
  const proposer = new NgramProposer();
  const context = { tokens, length: 0 };
  for (context.length = 1; context.length < tokens.length - 20; context.length += 1 + Math.floor(40 * random())) {
    const text = letters.slice(0, context.length);
    const [tokenId] = propose(proposer, context, 1).tokenIds;
    if (text.slice(0, -1).includes(text.at(-1))) expect(text.includes(`${text.at(-1)}${tokenId}`)).toBe(true);
  }
  context.length = tokens.length - 1;
  propose(proposer, context, 4);
  let reads = 0;
  context.tokens = new Proxy(tokens, { get: (_, key) => (reads++ >= 0 ? tokens[key] : 0) });
  context.length++;
  expect(propose(proposer, context, 4).tokenIds).toEqual([...tokens.subarray(19_020, 19_024)]);
  expect(reads).toBeLessThan(10);
});

test("a grammar previews a draft's bitmasks, and is left as it was", () => {
  const start = compileFormat({ type: "regex", pattern: "a[bc]+d[ef]" });
  const [previewing, walking] = [start(), start()];
  const draft = [...Buffer.from("abcdf")];
  const bitmasks = previewing.previewBitmasks(draft);
  expect(previewing.error).toBeUndefined();
  // The last token completes the output, so nothing is sampled after it.
  expect(bitmasks).toHaveLength(4);
  expect(previewing.previewBitmasks([...Buffer.from("abxb")])).toHaveLength(2);
  for (const [at, bitmask] of bitmasks.entries()) {
    expect(previewing.bitmask).toEqual(walking.bitmask);
    for (const constraint of [previewing, walking]) constraint.accept(draft[at]);
    expect(bitmask).toEqual(walking.bitmask);
  }
  expect([previewing.error, previewing.isComplete, isAllowed(previewing, draft[4])]).toEqual([undefined, false, true]);
});
