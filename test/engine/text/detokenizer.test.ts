import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { Detokenizer } from "../../../src/engine/text/detokenizer.ts";
import { loadSyncTokenizer } from "../../../src/engine/text/sync-tokenizer.ts";
import { buildVocabulary } from "../../../src/engine/text/vocabulary.ts";
import { tokenizerFixture } from "../../support/tiny-model.ts";

const RUNS = { seed: 1, numRuns: 1000 };

/** Pushes each piece as a token. Pieces before `firstMayStop` are below the minimum length. */
function stream(pieces: string[], stop: string[], firstMayStop = 0): string[] {
  const vocabulary = buildVocabulary(pieces, new Set(), { type: "ByteFallback" });
  const detokenizer = new Detokenizer(vocabulary, { stop, continuesText: true });
  const outputs = pieces.map((_, id) => detokenizer.push(id, id >= firstMayStop));
  return [...outputs.map(({ text, stopped }) => (stopped ? `${text}■` : text)), detokenizer.finish()];
}

test.each<[string, string[], string[], string[]]>([
  ["a character split over tokens", ["<0xF0>", "<0x9F>", "<0x99>", "<0x82>"], [], ["", "", "", "🙂", ""]],
  ["a character left unfinished", ["a", "<0xE4>"], [], ["a", "", "\ufffd"]],
  ["a stop split over tokens", ["aE", "N", "Db", "c"], ["END"], ["a", "", "■", "■", ""]],
  ["a false start", ["aEN", "x", "E"], ["END"], ["a", "ENx", "", "E"]],
  ["a start inside a false start", ["aa", "a", "b"], ["aab"], ["", "a", "■", ""]],
  ["two stops in one token", ["xabcd"], ["c", "abcd"], ["x■", ""]],
  ["stops that no text can hold", ["🙂"], ["", "\ude42", "\ud83d"], ["🙂", ""]],
])("%s", (_, pieces, stop, outputs) => {
  expect(stream(pieces, stop)).toEqual(outputs);
});

test("below the minimum length, a stop counts only if it ends later", () => {
  expect(stream(["END", "E", "ND"], ["END"], 2)).toEqual(["END", "", "■", ""]);
  expect(stream(["ab", "x"], ["ab", "abc"], 1)).toEqual(["", "abx", ""]);
});

describe.each(["llama3", "llama2", "metaspace"])("with the %s vocabulary", async (name) => {
  const folder = tokenizerFixture(name);
  const { info, encode } = await loadSyncTokenizer(folder);
  const library = new Tokenizer(JSON.parse(readFileSync(join(folder, "tokenizer.json"), "utf8")), {});
  const decodeWhole = (ids: number[]): string =>
    library.decode(ids, { skip_special_tokens: true, clean_up_tokenization_spaces: false });
  const start = (stop: string[], continuesText = false) => new Detokenizer(info.vocabulary, { stop, continuesText });
  const decode = (ids: Iterable<number>, detokenizer: Detokenizer) =>
    Array.from(ids, (id) => detokenizer.push(id, true).text).join("") + detokenizer.finish();

  test("incremental decoding of any ids, broken characters included, matches the library's decode", () => {
    const anyIds = fc.array(fc.nat(info.vocabSize - 1), { minLength: 1, maxLength: 60, size: "max" });
    fc.assert(
      fc.property(anyIds, (ids) => {
        // We drop a leading space that is a byte token, and a Metaspace decoder keeps it. Encoding never produces one.
        fc.pre(name !== "metaspace" || !decodeWhole(ids).startsWith(" "));
        expect(decode(ids, start([]))).toBe(decodeWhole(ids));
      }),
      RUNS,
    );
  });

  test("the stream holds back only a possible stop, and ends before the first that counts", () => {
    const unit = fc.constantFrom("a", "b", " ", "the", "\n", "你", "鑫", "🙂", "🦀");
    const texts = fc.string({ unit, minLength: 1, maxLength: 30, size: "max" });
    const stopLists = fc.array(fc.string({ unit, minLength: 1, maxLength: 3 }), { maxLength: 3 });
    fc.assert(
      fc.property(texts, stopLists, fc.nat(10), (source, stops, minTokens) => {
        const ids = [...encode(source, false)];
        const detokenizer = start(stops);
        let emitted = "";
        let before = "";
        for (const [index, id] of ids.entries()) {
          const { text, stopped } = detokenizer.push(id, index >= minTokens);
          emitted += text;
          const known = decodeWhole(ids.slice(0, index + 1)).replace(/\ufffd$/, "");
          const places = Array.from({ length: known.length }, (_, at) => at);
          const endsHere = (at: number) =>
            stops.some((stop) => known.startsWith(stop, at) && at + stop.length > before.length);
          const isOpen = (at: number) =>
            stops.some((stop) => stop.length > known.length - at && stop.startsWith(known.slice(at)));
          const stopAt = index >= minTokens ? places.find(endsHere) : undefined;
          expect(stopped).toBe(stopAt !== undefined);
          expect(emitted).toBe(known.slice(0, stopAt ?? places.find(isOpen)));
          if (stopped) return detokenizer.finish() === "";
          before = known;
        }
        return emitted + detokenizer.finish() === before;
      }),
      RUNS,
    );
  });

  test("a leading space stays when the output continues text", () => {
    const ids = encode(info.vocabulary.dropsLeadingSpace ? "the sea" : " the sea", true);
    expect(decode(ids, start([], true))).toBe(" the sea");
    expect(decode(ids, start([], false))).toBe(name === "llama3" ? " the sea" : "the sea");
  });

  test("special ids, and ids past the tokenizer's, give no text", () => {
    expect(decode([...info.specialTokenIds, info.vocabSize, info.vocabSize + 20], start([]))).toBe("");
  });
});
