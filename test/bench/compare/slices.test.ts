// `compare --max-time` on made-up servers, whose answers take time only on a fake clock.
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { comparisonJunit, comparisonMarkdown, comparisonText } from "../../../src/bench/compare/formats.ts";
import { metricNamed } from "../../../src/bench/compare/metrics.ts";
import { openDataset } from "../../../src/bench/datasets/dataset.ts";
import { comparisonPage } from "../../../src/bench/html/comparison.ts";
import { parseServerCommand } from "../../../src/bench/run/command-line.ts";
import { compareLive } from "../../../src/bench/run/compare.ts";
import { seededRandom } from "../../../src/random.ts";
import { record } from "../support.ts";

beforeEach(() => void vi.useFakeTimers({ toFake: ["performance"] }));
afterEach(() => void vi.useRealTimers());

/** `answer` gives a request's time, and any other fields of its record. Clients take their requests in turn. */
function madeUpServer(name, answer, log) {
  async function send({ plan }, begin) {
    const hooks = begin({ model: "m", heading: [], settings: { command: "stress" }, describeActivity: async () => "" });
    const identity = { ...record().run, id: name, planned: 0, concurrency: plan.concurrency };
    for await (const { from, to } of hooks.slices) {
      log.push([name, from, to]);
      const freeMs = Array(plan.concurrency).fill(0);
      for (let index = from; index < to; index++) {
        const { ms = 50, tokens = 5, ...fields } = answer(index);
        const dueMs = freeMs[index % plan.concurrency];
        const chunksMs = Array.from({ length: tokens }, (_, chunk) => dueMs + (ms * (chunk + 1)) / tokens);
        const times = { dueMs, sentMs: dueMs, endMs: dueMs + ms, chunksMs };
        hooks.onRecord(record({ run: identity, index, askedTokens: 5, outputTokens: tokens, ...times, ...fields }));
        freeMs[index % plan.concurrency] += ms;
      }
      vi.advanceTimersByTime(Math.max(...freeMs));
    }
    return { identity, conditions: {} };
  }
  const open = async () => ({
    dataset: await openDataset("random:in=8,out=5"),
    defaultConcurrency: 2,
    workloadOptions: () => ({ form: "text", remote: true }),
    send,
    close: async () => {},
  });
  return { name, open };
}

async function compare(baseline, candidate, { maxTimeS = 60, run = {}, gate = {}, stop = new AbortController() } = {}) {
  const log = [];
  const kept = { baseline: [], candidate: [] };
  const results = {};
  const ignore = () => {};
  const monitor = {
    ...Object.fromEntries(["debug", "info", "warn", "warnOnce", "onProgress"].map((name) => [name, ignore])),
    beginWait: () => ignore,
    catchInterrupt: () => stop.signal,
    wasInterrupted: () => stop.signal.aborted,
  };
  const options = {
    targets: { baseline: madeUpServer("A", baseline, log), candidate: madeUpServer("B", candidate, log) },
    run: { warmup: 0, seed: 0, maxErrorRate: 0, ...run },
    maxTimeS,
    gate: { threshold: 0.05, ...gate },
    listener: {
      beginRun: (role) => ({ begin: ignore, record: (each) => kept[role].push(each) }),
      endRun: (role, _, result) => Object.assign(results, { [role]: result }),
    },
  };
  return { ...(await compareLive(options, monitor)), log, kept, results };
}

const steady = (ms) => () => ({ ms });
function noisy(ms, noise, seed) {
  const random = seededRandom(seed);
  return () => ({ ms: ms * (1 + noise * (2 * random() - 1)) });
}

test("both sides get the same new requests in a random order, and each keeps one run with no gaps", async () => {
  const { comparison, log, kept, results } = await compare(steady(50), steady(50));
  expect(comparison).toMatchObject({ decision: "pass", slices: { pairs: 20, requests: 10, sliceS: 0.25 } });
  const [ours, theirs] = ["A", "B"].map((side) => log.filter(([name]) => name === side).map(([, ...range]) => range));
  expect(theirs).toEqual(ours);
  const firsts = log.filter((_, at) => at % 2 === 0).map(([name]) => name);
  expect(firsts.join("")).toMatch(/^(?=.*AA)(?=.*BB)/);
  // Ten warm-up pairs of two requests come first.
  expect(kept.candidate.map(({ index }) => index)).toEqual([...Array(220).keys()]);
  expect(results.candidate.report).toMatchObject({ verdict: "valid", durationS: 5.5, outputTokensPerS: 200 });
});

test("a slower candidate fails as soon as that is sure, in every format", async () => {
  const { comparison } = await compare(noisy(50, 0.1, 1), noisy(55, 0.1, 2), { run: { numPrompts: 4 } });
  expect(comparison).toMatchObject({ decision: "regression", slices: { requests: 4 } });
  expect(comparison.slices.elapsedS).toBeLessThan(30);
  const [low, high] = comparison.figures[1].interval;
  expect([low < 0.1, high > 0.1]).toEqual([true, true]);
  for (const render of [comparisonText, comparisonMarkdown, comparisonJunit, comparisonPage])
    expect(render(comparison)).toMatch(/\d+ pairs, each slice 4 requests in 0.11 s; stopped after/);
});

test("a faster candidate is measured until it can be called so", async () => {
  const { comparison } = await compare(noisy(200, 0.2, 1), noisy(170, 0.2, 2));
  expect(comparison.slices.pairs).toBeGreaterThan(20);
  expect(comparison.summary).toMatch(/^Pass: .* The candidate is faster: Output throughput rose 1\d\.\d% \(\+/);
});

test("out of time, it says what it has ruled out", async () => {
  const { comparison } = await compare(noisy(200, 0.3, 1), noisy(200, 0.3, 2), { maxTimeS: 15 });
  expect(comparison.slices.elapsedS).toBeGreaterThan(14);
  expect(comparison.slices.elapsedS).toBeLessThan(15.2);
  const [throughput, ttft] = comparison.figures.map(({ interval }) =>
    interval.map((end) => Math.abs(100 * end).toFixed(1)),
  );
  expect(comparison.summary).toContain(`more than ${throughput[0]}% in Output throughput, ${ttft[1]}% in TTFT p50`);
});

test("slices too long for the time decide nothing, however large the change", async () => {
  const { comparison } = await compare(steady(4000), steady(8000), { maxTimeS: 20 });
  expect(comparison.decision).toBe("inconclusive");
  expect(comparison.summary).toMatch(
    /time for 1 pair of slices, and a decision needs 20\. A slice took 6\.0 s\. Shorten/,
  );
});

test("a candidate that is faster because it does less neither passes nor is called faster", async () => {
  const short = await compare(steady(50), () => ({ ms: 30, tokens: 4 }));
  expect(short.comparison.summary).toMatch(
    /^Inconclusive: the comparison is not fair\. Answers had 5\.0 .* short-output/,
  );
  expect(short.comparison.summary).not.toContain("faster");
  // The lengths vary far more from slice to slice than between the sides.
  const lengths = (share) => (index) => ({ inputTokens: share * (index % 50 < 25 ? 100 : 2000) });
  expect((await compare(lengths(1), lengths(0.9))).comparison.unfair).toEqual([expect.stringContaining("Prompts had")]);
});

test("a failure stops the slices at once, unless it is allowed", async () => {
  let asked = 0;
  const failing = (index) => {
    asked = index;
    return index === 100 ? { outcome: "failed", error: { cause: "http-500", message: "down" } } : {};
  };
  await expect(compare(steady(50), failing)).rejects.toThrow("Can't judge the candidate's run: the run is invalid");
  expect(asked).toBe(109);
  expect((await compare(steady(50), failing, { run: { maxErrorRate: 0.02 } })).comparison.decision).toBe("pass");
});

test("a limit on a tail takes every request, and a pass waits for a hundred", async () => {
  const gate = { limits: [{ metric: metricNamed("e2e.max", "p99"), value: 240 }] };
  const { comparison } = await compare(steady(200), (index) => ({ ms: index === 90 ? 250 : 200 }), { gate });
  expect(comparison.summary).toBe("Limit broken: End-to-end max is 250 ms, over its limit of 240 ms.");
});

test("Ctrl-C compares the pairs that finished", async () => {
  const stop = new AbortController();
  const stopping = (index) => (index === 75 ? (stop.abort() ?? {}) : {});
  expect(await compare(steady(50), stopping, { stop, gate: { strict: true } })).toMatchObject({
    interrupted: true,
    comparison: { decision: "inconclusive", slices: { pairs: 5 } },
  });
});

test("a server's command is split without a shell, and named without its secrets", () => {
  const text = `HF_TOKEN=hf_1 GPU=0 serve 'my $model' --port {port} --api-key k1 k2 --max-tokens 5 --key=k3 --db x://u:pw@h`;
  expect(parseServerCommand(text, "it")).toEqual({
    env: { HF_TOKEN: "hf_1", GPU: "0" },
    command: [
      "serve",
      "my $model",
      ..."--port {port} --api-key k1 k2 --max-tokens 5 --key=k3 --db x://u:pw@h".split(" "),
    ],
    secrets: ["hf_1", "k1", "k2", "k3", "pw"],
    name:
      "HF_TOKEN=[hidden] GPU=0 serve my $model --port {port} --api-key [hidden] [hidden] --max-tokens 5 " +
      "--key=[hidden] --db x://u:[hidden]@h",
  });
  expect(() => parseServerCommand("cd x && serve {port}", "it")).toThrow("can't have &&");
  expect(() => parseServerCommand("serve {port} --api-key 'k1", "it")).toThrow(/^(?!.*k1).*Check its quotes/);
  expect(() => parseServerCommand("PORT={port}", "it")).toThrow("no program");
});

test.each([
  ["sh -c 'serve --api-key sesame --port {port}'", "sh -c serve --api-key [hidden] --port {port}"],
  ["sh -c 'cd x; HF_TOKEN=sesame serve {port}'", "sh -c cd x; HF_TOKEN=[hidden] serve {port}"],
  ["docker run --env=HF_TOKEN=sesame image", "docker run --env=HF_TOKEN=[hidden] image"],
  [`serve --auth-config '{"api_key": "sesame"}'`, 'serve --auth-config {"api_key": "[hidden]"}'],
  ["serve -H 'Authorization: Bearer sesame'", "serve -H Authorization: Bearer [hidden]"],
  ["serve --to 'http://h/?key=sesame&a=b'", "serve --to http://h/?key=[hidden]&a=b"],
  ["serve --login from-the-environment", "serve --login [hidden]"],
  ["NO_TOKEN=1 serve llama-3.1", "NO_TOKEN=1 serve llama-3.1"],
])("the command %s is named without its secret", (text, name) => {
  vi.stubEnv("SOME_TOKEN", "from-the-environment");
  expect(parseServerCommand(text, "it").name).toBe(name);
  vi.unstubAllEnvs();
});
