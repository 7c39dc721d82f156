import { cpSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { TokenOutput } from "../../../src/engine/text/backend.ts";
import { type ModelFile, parseModelFile } from "../../../src/engine/text/sentencepiece/model-file.ts";
import { createProcessor } from "../../../src/engine/text/sentencepiece/processor.ts";
import { openTokenizer } from "../../../src/engine/text/tokenizer.ts";
import { scratchFolder } from "../../bench/support.ts";
import { tinyModel, tokenizerFixture } from "../../support/tiny-model.ts";
import { engineOn } from "../generation-fixtures.ts";
import { refusal } from "../models/scratch.ts";
import { collect } from "../scripted-engine.ts";

const FIXTURE = tokenizerFixture("internlm2-pieces");
const readJson = (file: string) => JSON.parse(readFileSync(join(FIXTURE, file), "utf8"));
const CONFIG = readJson("tokenizer_config.json");
const MODEL = readFileSync(join(FIXTURE, "tokenizer.model"));
const IM_END = 5;

function writeTokenizer(changes: object, model: Buffer | string = MODEL): string {
  const folder = scratchFolder();
  writeFileSync(join(folder, "tokenizer.model"), model);
  writeFileSync(join(folder, "tokenizer_config.json"), JSON.stringify({ ...CONFIG, ...changes }));
  return folder;
}

function encodeWith(file: ModelFile, text: string): number[] {
  const output = new TokenOutput();
  createProcessor(file)(text, output);
  return output.ids;
}

const { texts, variants } = JSON.parse(readFileSync(tokenizerFixture("sentencepiece-variants.json"), "utf8"));

test.each<{ name: string; model: string; ids: number[][] }>(variants)(
  "$name: the ids are Python's",
  ({ model, ids }) => {
    const file = parseModelFile(Buffer.from(model, "base64"));
    for (const [index, text] of texts.entries())
      expect(encodeWith(file, text), JSON.stringify(text)).toEqual(ids[index]);
  },
);

test("a model with a damaged byte gives ids within its vocabulary, or is refused", () => {
  const models = variants.map(({ model }) => Buffer.from(model, "base64"));
  const damage = fc.tuple(fc.constantFrom<Buffer>(...models), fc.nat(), fc.nat(255));
  fc.assert(
    fc.property(damage, ([model, offset, byte]) => {
      const bytes = Buffer.from(model);
      bytes[offset % bytes.length] = byte;
      try {
        const file = parseModelFile(bytes);
        expect(encodeWith(file, texts.at(-1)).filter((id) => !file.pieces[id])).toEqual([]);
      } catch (error) {
        expect(error.message).toContain("not a whole SentencePiece model");
      }
    }),
    { seed: 1, numRuns: 200 },
  );
});

test("an InternLM2 as published chats, streams whole characters, and stops at its placeholder's token", async () => {
  const folder = scratchFolder();
  cpSync(tinyModel("internlm2"), folder, { recursive: true });
  rmSync(join(folder, "tokenizer.json"));
  cpSync(FIXTURE, folder, { recursive: true });
  writeFileSync(join(folder, "generation_config.json"), JSON.stringify({ eos_token_id: [2, IM_END] }));
  const { engine, pipe } = await engineOn(folder);
  expect(engine.tokenizer.specialTokens.get(IM_END)).toBe("<|im_end|>");

  // The biases rank the tokens in order, and the penalty removes each once it has been generated.
  const bytes = await engine.tokenizer.encode("鑫", { addSpecialTokens: false });
  const answer = [...bytes, IM_END];
  const logitBias = Object.fromEntries(answer.map((id, at) => [id, 1e8 / 10 ** at]));
  const prompt = { tokenIds: [1], logitBias, repetitionPenalty: 1e6 };
  const updates = await collect(pipe.stream(prompt));
  expect(bytes).toHaveLength(3);
  expect(updates.map(({ text }) => text).filter(Boolean)).toEqual(["鑫"]);
  expect(updates.at(-1).result).toMatchObject({ tokenIds: answer, finishReason: "stop" });

  const { messages, chatIds } = readJson("expected.json");
  expect((await pipe.generate({ messages, maxTokens: 1 }))[0].promptTokens).toBe(chatIds.length);
});

test("the config sets BOS, EOS and the whitespace that an added token strips", async () => {
  const added_tokens_decoder = { 500: { content: "<x>", lstrip: true, rstrip: true } };
  const tokenizer = await openTokenizer(
    writeTokenizer({ add_bos_token: false, add_eos_token: true, added_tokens_decoder }),
  );
  onTestFinished(tokenizer.close);
  const [a] = await tokenizer.encode("a");
  expect([...(await tokenizer.encode("a  <x> a"))]).toEqual([a, 500, a, 2]);
  expect(await tokenizer.encode("\ud800a")).toEqual(await tokenizer.encode("\ufffda"));
});

test.each([
  ["cut short", {}, MODEL.subarray(0, 3000), "not a whole SentencePiece model"],
  ["empty", {}, "", "not a whole SentencePiece model"],
  ["tiktoken's", {}, "IQ== 0\nIg== 1\n", "not a whole SentencePiece model"],
  [
    "another class's",
    { tokenizer_class: "T5Tokenizer" },
    MODEL,
    "'T5Tokenizer' is not supported. Write a tokenizer.json",
  ],
  ["not legacy", { legacy: false }, MODEL, "sets legacy to false"],
  ["without its BOS", { bos_token: "<start>" }, MODEL, "no bos_token '<start>'"],
])("a tokenizer.model that is %s is refused", async (_, changes, model, words) => {
  expect(await refusal(openTokenizer(writeTokenizer(changes, model)))).toContain(words);
});
