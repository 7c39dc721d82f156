import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { MergeTable, mergeSpan, mergeSymbols } from "../../../src/engine/text/bpe.ts";
import { createPreTokenizer } from "../../../src/engine/text/pre-tokenizer.ts";
import { loadSyncTokenizer } from "../../../src/engine/text/sync-tokenizer.ts";
import { scratchFolder } from "../../bench/support.ts";
import { tokenizerFixture } from "../../support/tiny-model.ts";

const { splitTexts, steps, texts, tokenizers } = JSON.parse(
  readFileSync(tokenizerFixture("json-variants.json"), "utf8"),
);

test("every pre-tokenizer and split behaviour cuts text as the Rust library does", () => {
  for (const { definition, pieces } of steps) {
    const cut = splitTexts.map((text: string) => {
      const found: string[] = [];
      createPreTokenizer(definition)((piece) => found.push(piece))(text, true);
      return found;
    });
    expect(cut, JSON.stringify(definition)).toEqual(pieces);
  }
});

test.each<{ name: string; definition: object; ids: number[][] }>(tokenizers)(
  "$name: the ids are the Rust library's, with added tokens of every kind",
  async ({ definition, ids }) => {
    const folder = scratchFolder();
    writeFileSync(join(folder, "tokenizer.json"), JSON.stringify(definition));
    const { encode } = await loadSyncTokenizer(folder);
    for (const [at, text] of texts.entries()) expect([...encode(text, true)], JSON.stringify(text)).toEqual(ids[at]);
  },
);

test("merging a window at a time gives the tokens of merging all at once, whatever the merges and their ranks", () => {
  const merges = fc.array(fc.tuple(fc.nat(), fc.nat(), fc.nat(30)), { minLength: 5, maxLength: 40 });
  const runs = fc.array(fc.tuple(fc.nat(2), fc.constantFrom(1, 1, 1, 2, 3, 70)), { minLength: 20, maxLength: 80 });
  fc.assert(
    fc.property(merges, runs, (merges, runs) => {
      const table = new MergeTable(merges.length);
      for (const [at, [left, right, rank]] of merges.entries())
        table.add(left % ((3 + at / 3) | 0), right % ((3 + at / 3) | 0), rank, 3 + at);
      const symbols = runs.flatMap(([symbol, length]) => Array(length).fill(symbol));
      expect(mergeSymbols(table, symbols, () => {})).toEqual(mergeSpan(table, symbols, 0, symbols.length));
    }),
    { seed: 1, numRuns: 300 },
  );
});

test("a last symbol that changes every pair before it is followed back to the start", () => {
  // Later pairs rank lower, so the pairing is decided from the end.
  const symbols = Array.from({ length: 201 }, (_, at) => at);
  const table = new MergeTable(200);
  for (let at = 0; at < 200; at++) table.add(at, at + 1, 200 - at, 1000 + at);
  const expected = [0, ...Array.from({ length: 100 }, (_, pair) => 1001 + 2 * pair)];
  expect(mergeSymbols(table, symbols, () => {}).ids).toEqual(expected);
});
