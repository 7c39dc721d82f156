import { describe, expect, test } from "vitest";
import { openDataset } from "../../src/bench/datasets/dataset.ts";
import { pickDatasetOptions } from "../../src/bench/run/run.ts";
import type { Workload, WorkloadOptions } from "../../src/bench/workload/types.ts";
import { buildWorkload } from "../../src/bench/workload/workload.ts";
import { characterTokenizer, conversation, scratchFile } from "./support.ts";

async function workloadOf(source: string | unknown[], options: Partial<WorkloadOptions> = {}): Promise<Workload> {
  const dataset = await openDataset(typeof source === "string" ? source : scratchFile(JSON.stringify(source)));
  return buildWorkload(dataset, { tokenizer: characterTokenizer(), vocabSize: 128, sessionLen: 4096, ...options });
}

const requestsOf = (workload: Workload) => Array.from({ length: workload.count }, (_, at) => workload.requestAt(at));
const textsOf = (workload: Workload) =>
  requestsOf(workload).map(({ prompt }) => String.fromCharCode(...(prompt as Int32Array)));
const lengthsOf = (workload: Workload) =>
  requestsOf(workload).map((each) => [(each.prompt as Int32Array).length, each.outputTokens]);
const sized = (prompt: number, answer: number) => conversation("p".repeat(prompt), "a".repeat(answer));
const numbered = (count: number) => Array.from({ length: count }, (_, at) => conversation(`prompt ${at}`, "answer"));

describe("sampling a file", () => {
  test("the length filter's edges", async () => {
    const records = [sized(3, 4), sized(4, 3), sized(4, 4), sized(1024, 1024), sized(1025, 4), sized(1000, 1049)];
    const workload = await workloadOf(records, { shuffle: false });
    expect(lengthsOf(workload)).toEqual([
      [4, 4],
      [1024, 1024],
    ]);
    for (const reason of ["prompt-too-short", "answer-too-short", "prompt-too-long", "total-too-long"]) {
      expect(workload.notices.join()).toContain(`1 ${reason}`);
    }
    expect(workload.notices.join()).toContain("has 2 usable records, fewer than the default -n of 5,000");
  });

  test("the context length lowers the total", async () => {
    const workload = await workloadOf([sized(50, 50), sized(51, 50)], { sessionLen: 100, maxTotalLen: 500 });
    expect(lengthsOf(workload)).toEqual([[50, 50]]);
    expect(workload.notices.join()).toContain("lowered to the context length, 100");
  });

  test("only what is sampled is tokenized", async () => {
    const tokenizer = characterTokenizer();
    await workloadOf(numbered(1000), { tokenizer, count: 7 });
    expect(tokenizer.encoded).toHaveLength(14);
  });

  test("skips counted in part of the file say so", async () => {
    const records = [sized(1, 4), ...numbered(2), sized(1, 4)];
    expect((await workloadOf(records, { count: 2, shuffle: false })).notices[0]).toMatch(
      /only in the 3 drawn\):\n +1 /,
    );
    expect((await workloadOf(records)).notices[0]).not.toContain("drawn");
  });

  test("exactly n are found, however rare", async () => {
    const records = [...numbered(5), ...Array.from({ length: 500 }, () => sized(1, 1))];
    expect(textsOf(await workloadOf(records, { count: 5 })).sort()).toEqual(
      [0, 1, 2, 3, 4].map((at) => `prompt ${at}`),
    );
  });

  test("a seed fixes the sample and its fingerprint", async () => {
    const sample = (seed: number, count = 20) => workloadOf(numbered(100), { seed, count });
    const [first, again, other, larger] = await Promise.all([sample(1), sample(1), sample(2), sample(1, 30)]);
    expect(textsOf(again)).toEqual(textsOf(first));
    expect(again.fingerprint).toBe(first.fingerprint);
    expect(textsOf(other)).not.toEqual(textsOf(first));
    expect(textsOf(larger).slice(0, 20)).toEqual(textsOf(first));
    expect(new Set([first, other, larger].map((each) => each.fingerprint)).size).toBe(3);
  });

  test("an explicit n above the usable count needs repeat, and repeats are told", async () => {
    await expect(workloadOf(numbered(2), { count: 5 })).rejects.toThrow(/has 2 usable records.*--repeat/);
    const workload = await workloadOf(numbered(2), { count: 5, repeat: true, shuffle: false });
    expect(textsOf(workload)).toEqual(["prompt 0", "prompt 1", "prompt 0", "prompt 1", "prompt 0"]);
    expect(workload.notices).toEqual(["An earlier prompt is repeated in 3 requests of 5."]);
  });

  test("a large file that can't suffice is refused untokenized", async () => {
    const tokenizer = characterTokenizer();
    await expect(workloadOf(numbered(5001), { tokenizer, count: 6000 })).rejects.toThrow("at most 5,001 usable");
    expect(tokenizer.encoded).toEqual([]);
  });

  test("a file's own duplicates are told", async () => {
    expect((await workloadOf([sized(5, 5), sized(5, 6), sized(6, 6)])).repeatedPrompts).toBe(1);
  });

  test("nothing usable, or no tokenizer, is refused", async () => {
    await expect(workloadOf([sized(1, 9)], { repeat: true })).rejects.toThrow(
      /no usable record.*\n.*1 prompt-too-short/,
    );
    await expect(workloadOf(numbered(1), { tokenizer: undefined })).rejects.toThrow("Add --tokenizer");
  });
});

describe("synthetic datasets", () => {
  test("lengths are exact, with no filter and no tokenizer", async () => {
    const workload = await workloadOf("random:out=1,in=3000", { count: 2, tokenizer: undefined });
    expect(lengthsOf(workload)).toEqual([
      [3000, 1],
      [3000, 1],
    ]);
  });

  test("prompts differ as early as the vocabulary allows, and hold no special token", async () => {
    const prompts = requestsOf(await workloadOf("random:in=16,out=1", { vocabSize: 200 })).map(
      (each) => each.prompt as Int32Array,
    );
    expect(new Set(prompts.slice(0, 126).map((ids) => ids[0])).size).toBe(126);
    expect(new Set(prompts.map((ids) => `${ids[0]} ${ids[1]}`)).size).toBe(5000);
    expect(prompts.every((ids) => ids.every((id) => id >= 2 && id < 128))).toBe(true);
  });

  test("a seed fixes the prompts", async () => {
    const prompts = async (seed: number) => textsOf(await workloadOf("random:in=16,out=1", { count: 3, seed }));
    expect(await prompts(1)).toEqual(await prompts(1));
    expect(await prompts(2)).not.toEqual(await prompts(1));
  });

  test("a synthetic dataset may fill the context, but not pass it", async () => {
    expect((await workloadOf("random:in=90,out=10", { sessionLen: 100 })).count).toBe(5000);
    await expect(workloadOf("random:in=90,out=11", { sessionLen: 100 })).rejects.toThrow("context length is 100");
    await expect(workloadOf("random:in=9,out=1", { sessionLen: 100, maxTokens: 50, turns: 2 })).rejects.toThrow(
      /, with --max-tokens 50 and --turns 2, needs 118 tokens .* or lower those flags/,
    );
  });

  test("too few different prompts need repeat", async () => {
    await expect(workloadOf("random:in=1,out=1", { count: 127 })).rejects.toThrow("only 126 different prompts");
    expect((await workloadOf("random:in=1,out=1", { count: 127, repeat: true })).repeatedPrompts).toBe(1);
  });

  test("flags for files are not ignored in silence", async () => {
    const flags = pickDatasetOptions({ maxPromptLen: 4, timeUnit: "s", imageDir: ".", shuffle: true, cacheBust: true });
    const { notices } = await workloadOf("random:in=8,out=8", flags);
    expect(notices).toEqual(
      ["--max-prompt-len", "--time-unit", "--image-dir"].map((flag) => `${flag} has no effect on a synthetic dataset.`),
    );
  });
});
