import { execFileSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { openModel } from "../../src/engine/models/open.ts";
import { openTokenizer } from "../../src/engine/text/tokenizer.ts";
import { type ChatMessage, pipeline } from "../../src/index.ts";
import { packagePath } from "../../src/paths.ts";
import { tokenizerFixture } from "../support/tiny-model.ts";
import { ensurePython } from "./python.ts";

const NEW_TOKENS = 48;
const CORPUS = readFileSync(packagePath("test/fixtures/corpus.txt"), "utf8");
const PROMPTS = [
  "The capital of Norway is",
  "def fibonacci(n):\n",
  "<|im_start|>user\nWhy is the sea salty?<|im_end|>\n<|im_start|>assistant\n",
  "你是谁？",
  // Long enough to be prefilled in chunks, and to span attention segments.
  CORPUS,
];

const awkward: { cases: { text: string }[]; messages: ChatMessage[] } = JSON.parse(
  readFileSync(join(tokenizerFixture("llama3"), "expected.json"), "utf8"),
);

const CONVERSATIONS = packagePath("../shared/data/conversations");

/** Real English and Chinese chats. */
function conversationTexts(): string[] {
  return ["sharegpt-gpt4-multiturn.jsonl", "sharegpt-zh-multiturn.jsonl"].flatMap((file) =>
    readFileSync(join(CONVERSATIONS, file), "utf8")
      .trim()
      .split("\n")
      .flatMap((line) => JSON.parse(line).conversations.map(({ value }: { value: string }) => value)),
  );
}

let python: string;

beforeAll(() => {
  python = ensurePython();
});

function askTransformers<T>(job: object): T {
  const options = { input: JSON.stringify(job), encoding: "utf8", maxBuffer: 1 << 28 } as const;
  return JSON.parse(execFileSync(python, [packagePath("test/peers/transformers_peer.py")], options));
}

// `tie` is how close two logits may be for either token to count as the best. SmolLM2's cache is f16.
describe.each([
  { name: "HuggingFaceTB/SmolLM2-135M-Instruct", tie: 0.02, chats: [awkward.messages, awkward.messages.slice(1)] },
  { name: "openai-community/gpt2", tie: 0.001, chats: [] },
])("$name", ({ name, tie, chats }) => {
  let folder: string;

  // transformers reads the snapshot that we download.
  beforeAll(async () => {
    const model = await openModel(name);
    await model.fetchWeights();
    folder = String(model.tokenizerFolder);
  });

  async function expectSameIds(texts: string[]): Promise<void> {
    const expected = askTransformers<{ texts: number[][]; chats: number[][] }>({
      task: "encode",
      folder,
      texts,
      chats,
    });
    const tokenizer = await openTokenizer(folder);
    onTestFinished(() => tokenizer.close());
    for (const [index, text] of texts.entries()) {
      expect([...(await tokenizer.encode(text))], text.slice(0, 80)).toEqual(expected.texts[index]);
    }
    for (const [index, chat] of chats.entries()) {
      expect([...(await tokenizer.encodeChat(chat))]).toEqual(expected.chats[index]);
    }
  }

  test("awkward texts and chats give the same ids", () => expectSameIds(awkward.cases.map(({ text }) => text)));

  test("real conversations give the same ids", async ({ skip }) => {
    skip(!existsSync(CONVERSATIONS), `${CONVERSATIONS} is absent`);
    await expectSameIds(conversationTexts());
  });

  test("greedy tokens are transformers' in f32, ties aside", async () => {
    const model = await pipeline(name);
    const results = await model.generate(PROMPTS, { maxTokens: NEW_TOKENS, ignoreEos: true });
    await model.close();
    expect(results.map(({ tokenIds, error }) => error ?? tokenIds.length)).toEqual(PROMPTS.map(() => NEW_TOKENS));

    const completions = results.map(({ index, tokenIds }) => ({ prompt: PROMPTS[index], tokenIds }));
    const verdicts = askTransformers<{ shortfalls: number[]; text: string }[]>({ task: "judge", folder, completions });
    expect(verdicts.map(({ text }) => text)).toEqual(results.map(({ text }) => text));
    const shortfalls = verdicts.flatMap((verdict) => verdict.shortfalls);
    expect(Math.max(...shortfalls)).toBeLessThan(tie);
    console.info(
      `${name}: ${shortfalls.filter((gap) => gap === 0).length} of ${shortfalls.length} tokens are the same`,
    );
  });
});
