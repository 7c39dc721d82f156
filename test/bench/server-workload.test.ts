import { mean, standardDeviation } from "simple-statistics";
import { describe, expect, onTestFinished, test } from "vitest";
import { onePrompt, openDataset } from "../../src/bench/datasets/dataset.ts";
import { fetchTokenizer } from "../../src/bench/run/tokenizer.ts";
import { workloadFrom } from "../../src/bench/workload/plan.ts";
import { buildWorkload } from "../../src/bench/workload/workload.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFile } from "./support.ts";

async function workloadOf(source, options = {}) {
  const dataset = await openDataset(typeof source === "string" ? source : scratchFile(JSON.stringify(source)));
  return buildWorkload(dataset, { form: "text", remote: true, ...options });
}

async function fixtureTokenizer(name) {
  const tokenizer = await fetchTokenizer(packagePath("test/fixtures/tokenizers", name), () => {});
  onTestFinished(() => tokenizer.close());
  return tokenizer;
}

const listOf = (count, at) => Array.from({ length: count }, (_, index) => at(index));
const requestsOf = (workload) => listOf(workload.count, workload.requestAt);
const wordsOf = ({ prompt }) => (Array.isArray(prompt) ? prompt[0].content : prompt).split(/\s/);
const sharedWords = (a, b) => wordsOf(a).findIndex((word, at) => word !== wordsOf(b)[at]);
const row = (timestamp, input_length, hash_ids = []) => ({ timestamp, input_length, output_length: 3, hash_ids });
const BATCH = listOf(20, (at) => ({ system: "You are a helpful assistant, as ever.", prompt: `Question ${at}` }));

describe("a server's cache", () => {
  test.each([
    ["a synthetic dataset", "random:in=8..40,out=4", "text", 20],
    ["a file", BATCH, "text", 1],
    ["a file as messages", BATCH, "messages", 1],
    ["a file that is repeated", BATCH.slice(0, 2), "text", 10],
    ["a trace", listOf(20, (at) => row(at, 30)), "text", 20],
  ])("has seen no prefix of %s, in a warm-up or an earlier run", async (_, source, form, openings) => {
    const runs = await Promise.all([1, 2].map(() => workloadOf(source, { form, count: 20, repeat: true })));
    const sent = runs.flatMap((run) => [...listOf(20, run.warmUpAt), ...requestsOf(run)]);
    expect(new Set(sent.map((request) => wordsOf(request).slice(0, 4).join())).size).toBe(2 * (20 + openings));
    const [first, second] = runs.map((run) => requestsOf(run).map(({ prompt: _, ...rest }) => rest));
    expect(second).toEqual(first);
    expect(runs[1]).toMatchObject({ fingerprint: runs[0].fingerprint, expectsCacheHits: false });
  });

  test("a tag goes before the prompt, which is kept whole", async () => {
    expect((await workloadOf(["Why?"])).requestAt(0).prompt).toMatch(/^([a-z]+ ){4}[a-z]+\nWhy\?$/);
  });

  test("clients with one key, and threads with one plan, send the same", async () => {
    const [one, other] = await Promise.all([1, 2].map(() => workloadOf(BATCH, { cacheKey: 7 })));
    expect(requestsOf(workloadFrom(structuredClone(other.plan)))).toEqual(requestsOf(one));
  });

  test("--no-cache-bust sends prompts unaltered, and still keeps them out of the warm-up", async () => {
    const workload = await workloadOf(["one", "two"], { cacheBust: false, shuffle: false });
    expect(requestsOf(workload).map(({ prompt }) => prompt)).toEqual(["one", "two"]);
    expect([workload.warmUpAt(0).prompt, workload.expectsCacheHits]).toEqual([expect.stringMatching(/\none$/), true]);
  });

  test("--prompt sends that very text", async () => {
    const workload = await buildWorkload(onePrompt(" Hi\n"), {
      form: "messages",
      remote: true,
      count: 2,
      maxTokens: 9,
    });
    const request = { prompt: [{ role: "user", content: " Hi\n" }], outputTokens: 9 };
    expect([workload.expectsCacheHits, ...requestsOf(workload)]).toMatchObject([true, request, request]);
  });
});

describe("synthetic datasets", () => {
  test("lengths are uniform or normal, as asked", async () => {
    const requests = requestsOf(await workloadOf("random:in=10..19,out=100~20", { count: 4000 }));
    const [inputs, outputs] = [requests.map((each) => wordsOf(each).length), requests.map((each) => each.outputTokens)];
    expect(inputs).toEqual(requests.map(({ inputTokens }) => inputTokens));
    expect([Math.min(...inputs), Math.max(...inputs), mean(inputs)]).toEqual([10, 19, expect.closeTo(14.5, 0)]);
    expect([Math.round(mean(outputs)), Math.round(standardDeviation(outputs))]).toEqual([100, 20]);
  });

  test("a prefix is shared within a run, and with nothing else", async () => {
    const [run, other] = await Promise.all([1, 2].map(() => workloadOf("random:in=20,out=1,prefix=30")));
    expect([run.requestAt(0).inputTokens, sharedWords(run.requestAt(0), run.requestAt(1))]).toEqual([50, 30]);
    for (const stranger of [run.warmUpAt(0), other.requestAt(0)])
      expect(sharedWords(run.requestAt(0), stranger)).toBeLessThan(4);
    expect(run.expectsCacheHits).toBe(true);
  });

  test.each(["llama3", "qwen2", "smollm2"])("text is exact in %s's tokens", async (name) => {
    const tokenizer = await fixtureTokenizer(name);
    for (const { prompt, inputTokens } of requestsOf(
      await workloadOf("random:in=3..90,out=1,prefix=7", { tokenizer, count: 20 }),
    )) {
      expect(await tokenizer.encode(prompt, { addSpecialTokens: true })).toHaveLength(inputTokens);
    }
  });

  test("a tokenizer whose tokens span words can't give exact text, and that is told", async () => {
    const { notices } = await workloadOf("random:in=90,out=1", { tokenizer: await fixtureTokenizer("llama2") });
    expect(notices).toEqual([expect.stringContaining("only about the lengths asked for")]);
  });
});

describe("conversations", () => {
  const TURNS = [{ turns: ["one", "two", "three"] }, { turns: ["only"] }];
  const PLAIN = { cacheBust: false, shuffle: false };
  const ANSWER = { text: " yes", outputTokens: 50 };

  test("each turn carries the server's own answers, up to --turns", async () => {
    const workload = await workloadOf(TURNS, { ...PLAIN, form: "messages", turns: 2 });
    const second = workload.nextTurn(workload.requestAt(0), ANSWER);
    expect(second).toMatchObject({ index: 0, turn: 1, inputTokens: 52 });
    expect(second.prompt).toEqual(
      ["one", " yes", "two"].map((content, at) => ({ role: at % 2 ? "assistant" : "user", content })),
    );
    expect([second, workload.requestAt(1)].map((last) => workload.nextTurn(last, ANSWER))).toEqual([
      undefined,
      undefined,
    ]);
    expect(workload).toMatchObject({ count: 2, requestCount: 3, multiTurn: true });
  });

  test("as text, a turn starts with the last prompt and its answer", async () => {
    const workload = await workloadOf("random:in=8,out=50", { turns: 3, count: 2 });
    const first = workload.requestAt(1);
    expect(workload.nextTurn(first, ANSWER).prompt).toMatch(new RegExp(`^${first.prompt} yes\n\n(\\w+ ){7}\\w+$`));
    expect(workload).toMatchObject({ requestCount: 6, expectsCacheHits: true });
  });

  test("turns that would pass the server's context are left out, and told", async () => {
    const workload = await workloadOf(TURNS, { ...PLAIN, turns: Infinity, sessionLen: 300 });
    expect([workload.requestCount, workload.notices]).toEqual([
      3,
      [expect.stringContaining("left out of 1 conversation")],
    ]);
  });

  test("a triple's output_len is its limit, unless --max-tokens is given", async () => {
    const limits = async (maxTokens) =>
      requestsOf(
        await workloadOf(
          [
            ["a", 1, 7],
            ["b", 1, 2],
          ],
          { ...PLAIN, maxTokens },
        ),
      ).map((each) => each.outputTokens);
    expect([await limits(undefined), await limits(5)]).toEqual([
      [7, 2],
      [5, 5],
    ]);
  });
});

describe("replay", () => {
  const TRACE = [row(5000, 10), row(9000, 30), row(6000, 20)];
  const scheduleOf = async (options) =>
    requestsOf(await workloadOf(TRACE, options))
      .map((each) => `${wordsOf(each).length}@${each.arrivalMs}`)
      .join(" ");

  test.each([
    [{}, "10@0 20@1000 30@4000"],
    [{ speed: 4 }, "10@0 20@250 30@1000"],
    [{ count: Infinity, durationS: 2 }, "10@0 20@1000"],
    [{ count: 5, repeat: true }, "10@0 20@1000 30@4000 10@6000 20@7000"],
    [{ sessionLen: 25 }, "10@0 20@1000"],
  ])("with %j", async (options, schedule) => expect(await scheduleOf(options)).toBe(schedule));

  test("more than a trace has is refused", () => expect(scheduleOf({ count: 4 })).rejects.toThrow("--repeat"));

  test("equal hash_ids are equal blocks of 512 tokens", async () => {
    const workload = await workloadOf([
      row(0, 1100, [0, 1, 2]),
      row(0, 1030, [0, 1, 3]),
      row(1, 600, [0, 4]),
      row(2, 9, [5]),
    ]);
    const [first, ...others] = requestsOf(workload);
    expect(others.map((other) => sharedWords(first, other))).toEqual([1024, 512, 0]);
    expect([wordsOf(first).length, workload.expectsCacheHits]).toEqual([1100, true]);
  });
});
