import { expect, test } from "vitest";
import { scratchFile } from "../bench/support.ts";
import { GOOD_STREAM, scriptedServer } from "../bench/targets/scripted-server.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { codesOf, FILES, listeningMock, recordsIn, stress } from "./stress-support.ts";
import { Shell } from "./support.ts";

const subagent = (id) => ({
  t: 1,
  type: "subagent",
  requests: [{ t: 1, type: "n", in: 20, out: 30, hash_ids: [id], api_time: 1 }],
});
const SESSION = {
  block_size: 16,
  requests: [
    { t: 0, type: "s", in: 35, out: 4, hash_ids: [1, 2], api_time: 1 },
    subagent(8),
    subagent(9),
    { t: 3600, type: "s", in: 50, out: 4, hash_ids: [1, 2, 3], api_time: 1 },
  ],
};

test("both commands replay agent sessions, and the cache hits where the trace says", async () => {
  const [shell, trace] = [new Shell(), scratchFile(`${JSON.stringify(SESSION)}\n`.repeat(2), "weka.jsonl")];
  const flags = ["--max-think-time", "300ms", "-c", "1"];
  const served = await stress((await listeningMock({ prefixCache: true })).url, ["--dataset", trace], flags);
  await shell.run("throughput", trace, tinyModel("llama3"), ...flags, ...FILES);
  for (const records of [served.records, recordsIn(shell)]) {
    expect(records.map(({ outcome, run }) => `${outcome} of ${run.planned}`)).toEqual(Array(8).fill("completed of 8"));
    for (const index of [0, 1]) {
      const [first, one, other, last] = records.filter((each) => each.index === index);
      expect([first.cachedTokens, last.cachedTokens, last.cacheableTokens]).toEqual([0, 32, 32]);
      expect([one.agent, other.agent].sort()).toEqual([1, 2]);
      expect(other.sentMs).toBeLessThan(one.endMs);
      expect(last.sentMs - other.endMs).toBeGreaterThan(299.9);
    }
  }
  expect(codesOf(served.result)).not.toContain("serialised");
});

test("both commands cancel the same requests, which are no errors", async () => {
  const [shell, dataset] = [new Shell(), "random:in=8,out=100"];
  const flags = "-n 10 -c 2 --turns 2 --cancel-rate 0.3".split(" ");
  const served = await stress((await listeningMock({ gapMs: 5 })).url, ["--dataset", dataset], flags);
  const inProcess = await shell.run("throughput", dataset, tinyModel("llama3"), ...flags, ...FILES);
  expect([served.status, inProcess.status]).toEqual([0, 0]);
  const [remote, local] = [served.records, recordsIn(shell)].map((records) => {
    expect(records).toHaveLength(20);
    expect(records.filter(({ outcome }) => outcome === "failed")).toEqual([]);
    return records.filter(({ outcome }) => outcome === "cancelled").map(({ index, turn }) => `${index}.${turn}`);
  });
  expect(remote.length).toBeOneOf([4, 5, 6, 7]);
  // A tiny model may finish an answer before the cancel reaches it.
  expect(remote).toEqual(expect.arrayContaining(local));
  expect(local).not.toEqual([]);
});

test("clients wait out a gateway's Retry-After, and its 429s count", async () => {
  let posts = 0;
  const { url } = await scriptedServer((response, { body }) => {
    if (body && ++posts > 3) response.writeHead(429, { "retry-after": "1" }).end();
    else response.end(GOOD_STREAM);
  });
  const { result } = await stress(url, "-c 2 --duration 2500ms");
  expect(result.requests.failed).toBeGreaterThanOrEqual(2);
  expect(result.requests.failed).toBeLessThanOrEqual(6);
  expect(codesOf(result)).toContain("rate-limited");
});

test.each([
  ["--think-time 100..500ms", "such as 500ms or 2s, or a range"],
  ["--think-time 2s..1s", "such as 500ms or 2s, or a range"],
  ["--think-time 1s --rate 5", "Add --turns, or drop it"],
  ["--max-think-time 1s", "has no later turns"],
  ["--cancel-rate 10", "from 0 to 1"],
  ["--cancel-rate 0.1 --no-stream", "Drop it, or --no-stream"],
  ["--cancel-rate 0.1 --protocol embeddings", "embeddings and rerank do not have"],
])("stress %s is refused", async (flags, message) => {
  const { status, stderr } = await stress((await listeningMock()).url, flags);
  expect([status, stderr]).toEqual([2, expect.stringContaining(message)]);
});
