import { execFile } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import { expect, onTestFinished, test, vi } from "vitest";
import { Detokenizer } from "../../../src/engine/text/detokenizer.ts";
import { openTokenizer } from "../../../src/engine/text/tokenizer.ts";
import { packagePath } from "../../../src/paths.ts";
import { scratchFolder } from "../../bench/support.ts";
import { tokenizerFixture } from "../../support/tiny-model.ts";
import { refusal } from "../models/scratch.ts";

const HELLO = [{ role: "user", content: "Hello" }];

const readJson = (folder: string, file: string) => JSON.parse(readFileSync(join(folder, file), "utf8"));

async function open(folder: string) {
  const tokenizer = await openTokenizer(folder);
  onTestFinished(() => tokenizer.close());
  return tokenizer;
}

/** A copy of the Qwen2-style tokenizer, with keys of one file replaced. */
function copyTokenizerWith(file: string, changes: object): string {
  const folder = scratchFolder();
  cpSync(tokenizerFixture("qwen2"), folder, { recursive: true });
  writeFileSync(join(folder, file), JSON.stringify({ ...readJson(folder, file), ...changes }));
  return folder;
}

test.each(["llama2", "llama3", "mistral", "metaspace", "qwen2", "smollm2", "internlm2-pieces", "llama-pieces"])(
  "a tokenizer in the style of %s agrees with Python's",
  async (name) => {
    const expected = readJson(tokenizerFixture(name), "expected.json");
    const tokenizer = await open(tokenizerFixture(name));
    expect(tokenizer).toMatchObject({ vocabSize: 500, eosTokenId: expected.eosTokenId, hasChatTemplate: true });
    expect([...(await tokenizer.encodeChat(expected.messages))]).toEqual(expected.chatIds);
    for (const { text, ids, bareIds, decoded } of expected.cases) {
      expect([...(await tokenizer.encode(text))], text).toEqual(ids);
      expect([...(await tokenizer.encode(text, { addSpecialTokens: false }))], text).toEqual(bareIds);
      const detokenizer = new Detokenizer(tokenizer.vocabulary, { stop: [], continuesText: false });
      expect(ids.map((id: number) => detokenizer.push(id, true).text).join("") + detokenizer.finish()).toBe(decoded);
    }
  },
);

test("a template that raises fails that call alone", async () => {
  const tokenizer = await open(tokenizerFixture("llama3"));
  const [message, ids] = await Promise.all([
    refusal(tokenizer.encodeChat([{ role: "pirate", content: "Arr" }])),
    tokenizer.encodeChat(HELLO),
  ]);
  expect(message).toContain("Unknown role: pirate");
  expect(ids.length).toBeGreaterThan(0);
});

test.each([
  [undefined, "has no chat template"],
  ["{% if %}", "chat template failed"],
])("with the template %s, only chats are refused", async (template, words) => {
  const tokenizer = await open(copyTokenizerWith("tokenizer_config.json", { chat_template: template }));
  expect(tokenizer.hasChatTemplate).toBe(template !== undefined);
  expect(await refusal(tokenizer.encodeChat(HELLO))).toContain(words);
  expect(await tokenizer.encode("a")).toHaveLength(1);
});

test("the template comes from its own file, or else is the default of a list", async () => {
  const templates = ["tool_use", "default"].map((name) => ({ name, template: name }));
  const folder = copyTokenizerWith("tokenizer_config.json", { chat_template: templates });
  const listed = await open(folder);
  expect(await listed.encodeChat(HELLO)).toEqual(await listed.encode("default"));
  writeFileSync(join(folder, "chat_template.jinja"), "own {{ eos_token }}");
  expect(await (await open(folder)).encodeChat(HELLO)).toEqual(await listed.encode("own <|im_end|>"));
});

test("the config may add tokens, and name them as objects", async () => {
  const token = { content: "<|done|>", special: true };
  const tokenizer = await open(
    copyTokenizerWith("tokenizer_config.json", { added_tokens_decoder: { 510: token }, eos_token: token }),
  );
  expect(tokenizer).toMatchObject({ vocabSize: 511, eosTokenId: 510, specialTokenIds: [496, 497, 498, 510] });
  expect([...(await tokenizer.encode("<|done|>"))]).toEqual([510]);
});

test.each([
  [{ decoder: { type: "WordPiece" } }, "WordPiece"],
  [{ decoder: null }, "the decoder null"],
  [{ pre_tokenizer: { type: "Split", pattern: { String: " " }, behavior: "Sideways" } }, "Sideways"],
  [{ pre_tokenizer: { type: "UnicodeScripts" } }, "UnicodeScripts"],
  [{ model: { type: "BPE", vocab: { a: 0 }, merges: ["a b"] } }, 'the merge "a b"'],
  [{ model: { type: "BPE", vocab: { a: 0 }, merges: [], dropout: 0.1 } }, "dropout"],
  [{ normalizer: { type: "Rot13" } }, "Rot13"],
  [{ model: undefined }, '"model"'],
  [{ model: { type: "BPE", vocab: {}, merges: [] } }, 'no token for "a"'],
])("a tokenizer.json with %j is refused by name", async (changes, words) => {
  expect(await refusal(openTokenizer(copyTokenizerWith("tokenizer.json", changes)))).toContain(words);
});

test("closing rejects what is pending, and what comes after", async () => {
  const tokenizer = await open(tokenizerFixture("qwen2"));
  const pending = expect(tokenizer.encode("a")).rejects.toThrow("closed");
  await tokenizer.close();
  await pending;
  await expect(tokenizer.encode("a")).rejects.toThrow("closed");
});

test("the thread's death rejects what is pending", async () => {
  const tokenizer = await open(tokenizerFixture("qwen2"));
  vi.spyOn(Worker.prototype, "postMessage").mockImplementationOnce(function (this: Worker) {
    void this.terminate();
  });
  await expect(tokenizer.encode("a")).rejects.toThrow("thread has ended");
});

test("the thread keeps a process alive while it works, and no longer", async () => {
  const script = `
    const { openTokenizer } = await import("${pathToFileURL(packagePath("dist/engine/text/tokenizer.js"))}");
    const tokenizer = await openTokenizer(process.argv[1]);
    console.log(String((await tokenizer.encode("a")).length));`;
  const flags = ["--input-type=module", "-e", script, tokenizerFixture("qwen2")];
  expect((await promisify(execFile)(process.execPath, flags, { timeout: 60_000 })).stdout).toBe("1\n");
});
