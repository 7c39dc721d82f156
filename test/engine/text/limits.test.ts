import { Worker } from "node:worker_threads";
import { expect, onTestFinished, test, vi } from "vitest";
import { TooManyTokensError } from "../../../src/engine/text/backend.ts";
import { MergeTable } from "../../../src/engine/text/bpe.ts";
import { ChatTemplate } from "../../../src/engine/text/chat-template.ts";
import { CancelledError, JobQueue } from "../../../src/engine/text/job-queue.ts";
import { loadSyncTokenizer } from "../../../src/engine/text/sync-tokenizer.ts";
import { openTokenizer } from "../../../src/engine/text/tokenizer.ts";
import { InputError } from "../../../src/errors.ts";
import { tokenizerFixture } from "../../support/tiny-model.ts";

const STYLES = ["qwen2", "llama2", "internlm2-pieces"];
const chinese = (length: number) => "今天的天气很好鑫".repeat(length / 8);

async function open(style: string) {
  const tokenizer = await openTokenizer(tokenizerFixture(style));
  onTestFinished(tokenizer.close);
  return tokenizer;
}

/** Counts lookups in the merge table, which is where BPE spends its time. */
function countLookups(work: () => void): number {
  const { findRank } = MergeTable.prototype;
  let count = 0;
  MergeTable.prototype.findRank = function (left, right) {
    count++;
    return findRank.call(this, left, right);
  };
  try {
    work();
  } finally {
    MergeTable.prototype.findRank = findRank;
  }
  return count;
}

test.each(STYLES)("%s: a text that just fits is accepted, and one token more is refused", async (style) => {
  const tokenizer = await open(style);
  for (const text of ["Hello there", chinese(8000)]) {
    const messages = [{ role: "user", content: text }];
    for (const encode of [
      (maxTokens?: number) => tokenizer.encode(text, { maxTokens }),
      (maxTokens?: number) => tokenizer.encodeChat(messages, {}, { maxTokens }),
    ]) {
      const ids = await encode();
      expect(await encode(ids.length)).toEqual(ids);
      await expect(encode(ids.length - 1)).rejects.toEqual(new TooManyTokensError(ids.length - 1));
    }
  }
});

test.each(STYLES)("%s: work is linear in a text with no spaces, and stops at the limit", async (style) => {
  const { encode } = await loadSyncTokenizer(tokenizerFixture(style));
  for (const repeat of [
    chinese,
    (length: number) => "e".repeat(length),
    (length: number) => "the ".repeat(length / 4),
  ]) {
    const [short, long] = [20_000, 80_000].map((length) => countLookups(() => encode(repeat(length), false)));
    expect(long / short).toBeCloseTo(4, 1);
    const refused = countLookups(() => expect(() => encode(repeat(80_000), false, 100)).toThrow(TooManyTokensError));
    expect(refused).toBeLessThan(short / 2);
  }
});

test("text that would stall the normalizer or overflow the word pattern is refused with its cause", async () => {
  const { encode } = await loadSyncTokenizer(tokenizerFixture("qwen2"));
  const marks = "\u0301\u0316".repeat(512);
  expect(encode(`x${marks}`, false)).toEqual(encode(`x${"\u0316".repeat(512)}${"\u0301".repeat(512)}`, false));
  expect(() => encode(`x${marks}\u0301`, false)).toThrow(/more than 1024 combining marks/);
  expect(() => encode(chinese(10_000_000), false, 100)).toThrow(InputError);
});

test("short prompts overtake a long one that has started, and all get their own ids", async () => {
  const tokenizer = await open("qwen2");
  const [unit, short] = [await tokenizer.encode(`${chinese(800)}\n`), await tokenizer.encode("Hello 今天")];
  let isDone = false;
  const long = tokenizer.encode(`${chinese(800)}\n`.repeat(2000)).finally(() => {
    isDone = true;
  });
  for (let turn = 0; turn < 3; turn++) expect(await tokenizer.encode("Hello 今天")).toEqual(short);
  expect(isDone).toBe(false);
  const ids = await long;
  expect([ids.length, ids.every((id, at) => id === unit[at % unit.length])]).toEqual([2000 * unit.length, true]);
});

test("an abort rejects its own calls with its reason, and tells the thread", async () => {
  const tokenizer = await open("qwen2");
  const leave = new AbortController();
  const calls = Array.from({ length: 20 }, () => tokenizer.encode(chinese(400_000), { signal: leave.signal }));
  const sent = vi.spyOn(Worker.prototype, "postMessage");
  onTestFinished(() => sent.mockRestore());
  leave.abort("left");
  expect(await Promise.allSettled(calls)).toEqual(Array(20).fill({ status: "rejected", reason: "left" }));
  expect(sent.mock.calls.map(([{ call }]) => call.method)).toEqual(Array(20).fill("cancel"));
  await expect(tokenizer.encode("a", { signal: leave.signal })).rejects.toBe("left");
  expect(await tokenizer.encode("a")).toHaveLength(1);
});

test("a cancelled job stops where it is, in the tokenizer or in a template, and a waiting one never starts", async () => {
  const { encode } = await loadSyncTokenizer(tokenizerFixture("qwen2"));
  const endless = "{% for a in range(100000) %}{% for b in range(1000) %}{% endfor %}{% endfor %}";
  const template = new ChatTemplate(new Map([["default", endless]]), {});
  for (const work of [() => encode(chinese(400_000), false), () => template.render([])]) {
    const events: unknown[] = [];
    const queue = new JobQueue(() => {
      if (events.length > 0) for (const id of [1, 2]) queue.cancel(id);
    });
    function run(): void {
      events.push("started");
      try {
        work();
      } catch (error) {
        events.push(error);
      }
    }
    for (const id of [1, 2]) queue.add({ id, cost: 1e9, run });
    queue.drain();
    expect(events).toEqual(["started", expect.any(CancelledError)]);
  }
});

test("short jobs run in order of arrival, and long ones shortest first", () => {
  const queue = new JobQueue(() => {});
  const order = [];
  for (const [id, cost] of [90_000, 3000, 50_000, 10, 200].entries())
    queue.add({ id, cost, run: () => order.push(id) });
  queue.drain();
  expect(order).toEqual([1, 3, 4, 2, 0]);
});
