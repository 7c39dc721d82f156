import { parse } from "csv-parse/sync";
import fc from "fast-check";
import { mean } from "simple-statistics";
import { describe, expect, test } from "vitest";
import { markdownText } from "../../../src/bench/markdown.ts";
import { OVERVIEW_COLUMNS, overviewCsvRows } from "../../../src/bench/overview/csv.ts";
import { overviewMarkdown, overviewText } from "../../../src/bench/overview/formats.ts";
import { buildOverview } from "../../../src/bench/overview/overview.ts";
import { judgeLead } from "../../../src/bench/overview/ranking.ts";
import { csvLine } from "../../../src/bench/report/csv.ts";
import { BATCHERS, draws } from "../simulated-runs.ts";
import { simulatedResult } from "./support.ts";

const BASE = simulatedResult(BATCHERS.GPU, { count: 100, concurrency: 4, input: 8, output: 4 });
const SLO = { objective: { slo: { ttftMs: 100 }, percentile: "p99" } } as const;
const SUSPECT = { verdict: "suspect", findings: [{ code: "short-output", message: "Short." }] };

/** A run with the given throughput and p99 TTFT. */
function run(label, concurrency, tokensPerS, ttftMs, { settings = {}, run = {}, ...rest } = {}) {
  const figures = { outputTokensPerS: tokensPerS, ttftMs: { ...BASE.ttftMs, p99: ttftMs } };
  const identity = { run: { ...BASE.run, concurrency, ...run }, settings: { ...BASE.settings, label, ...settings } };
  return { result: { ...BASE, ...figures, ...identity, ...rest } };
}

const atRate = (perS) => ({ run: { load: { kind: "rate", perS, burstiness: 1 } } });
const judged = (...runs) => buildOverview(runs, SLO).workloads[0];

describe("the answer", () => {
  test("is the most throughput within the SLO, and says that one run can't show the noise", () => {
    const { answer, notes, settings, ranking } = judged(
      run("a", 8, 900, 300),
      run("a", 4, 500, 60),
      run("b", 4, 600, 90),
      run("b", 1, 90, 70),
    );
    expect(answer).toBe("b at concurrency 4 has the most throughput within the SLO: 600 output tokens/s.");
    expect(notes).toEqual([
      expect.stringMatching(/^It is 20.0% ahead of a at concurrency 4. Each ran only once/),
      "a could still win between concurrency 4 and concurrency 8, where no load was tried.",
      "No higher load was tried on b, so it may take more.",
    ]);
    expect(ranking.map((at) => settings[at].outputTokensPerS)).toEqual([600, 500]);
  });

  test("is never a run that is not valid, unless it says so", () => {
    const invalid = run("c", 4, 999, 10, { verdict: "invalid", requests: { sent: 100, completed: 60, failed: 40 } });
    expect(judged(run("a", 4, 500, 60), run("b", 4, 800, 60, SUSPECT))).toMatchObject({
      answer: expect.stringMatching(/^a at .* among valid runs: 500/),
      notes: expect.arrayContaining([
        expect.stringMatching(/^b .* 800 .*does not count: it is suspect \(short-output\)/),
      ]),
    });
    expect(judged(run("a", 4, 500, 60), invalid).notes.join()).toContain("invalid, as 40 of 100 requests failed");
    expect(judged(run("b", 4, 800, 60, SUSPECT), invalid).answer).toMatch(/^b .*no valid run confirms it/);
    expect(judged(invalid)).toMatchObject({ best: null, answer: "There is no answer: every run is invalid." });
  });

  test("names the nearest setting where none qualifies, and an absent metric never does", () => {
    const { answer, notes } = judged(
      run("a", 4, 500, 300),
      run("b", 4, 400, 120),
      run("c", 4, 900, 0, { ttftMs: null }),
    );
    expect([answer, ...notes]).toEqual([
      "No setting keeps TTFT p99 within 100 ms.",
      "The nearest is b at concurrency 4: TTFT p99 is 120 ms.",
    ]);
  });

  test("needs every repeat to meet the SLO, and no longer run to have missed it", () => {
    const repeats = judged(run("a", 4, 900, 60), run("a", 4, 900, 105), run("b", 4, 500, 60));
    expect(repeats.answer).toMatch(/^b at/);
    expect(repeats.notes.join()).toContain("only just lost: 1 of 2 runs missed");
    const long = { ...atRate(9), requests: { sent: 900, completed: 900, failed: 0 }, settings: { numPrompts: 900 } };
    const { answer } = judged(
      run("a", 0, 1000, 60, atRate(10)),
      run("a", 0, 900, 400, long),
      run("a", 0, 500, 50, atRate(5)),
    );
    expect(answer).toMatch(/^a at 5 requests\/s/);
  });

  test("is a tie, led by the lower latency, where both kept up with one rate", () => {
    const { answer, notes } = judged(run("a", 0, 503, 90, atRate(5)), run("b", 0, 500, 40, atRate(5)));
    expect(answer).toMatch(/^b and a tie within the SLO: both took 5 requests\/s/);
    expect(notes[0]).toContain("TTFT p99 is 40.0 ms on b, and 90.0 ms on a");
  });

  test("gives cost, throughput per GPU and energy, and names a cheaper loser", () => {
    const gpu = { count: 4, joulesPerOutputToken: 0.5 };
    const { settings, notes } = judged(
      { ...run("a", 4, 1000, 60, { gpu }), pricePerHour: 7.2 },
      { ...run("b", 4, 500, 60), pricePerHour: 0.9, gpus: 1 },
    );
    expect(settings).toMatchObject([
      { costPerMillionTokens: 2, tokensPerSPerGpu: 250, joulesPerToken: 0.5 },
      { costPerMillionTokens: 0.5, tokensPerSPerGpu: 500, joulesPerToken: null },
    ]);
    expect(notes).toContain("The cheapest is b at concurrency 4, at 0.50 per million output tokens.");
  });

  test("names no cheaper server where both took one rate at one price", () => {
    const priced = (...about) => ({ ...run(...about, atRate(8)), pricePerHour: 3.6, gpus: 1 });
    const { notes } = judged(priced("a", 0, 1030, 90), priced("b", 0, 1000, 60));
    expect(notes.slice(1)).toEqual(["b at 8 requests/s costs 1.00 per million output tokens."]);
  });

  test("ranks embeddings by requests, apart from generation on the same dataset", () => {
    const embed = (label, rps) =>
      run(label, 4, null, 0, { rps, ttftMs: null, tpotMs: null, settings: { protocol: "embeddings" } });
    const { workloads } = buildOverview([embed("a", 10), embed("b", 30), run("a", 4, 500, 60)]);
    expect(workloads.map(({ answer }) => answer)).toEqual([
      "b at concurrency 4 has the most throughput: 30.0 requests/s.",
      "a at concurrency 4 has the most throughput: 500 output tokens/s.",
    ]);
  });
});

describe("noise", () => {
  const repeated = (label, values) => values.map((value) => run(label, 4, value, 60));

  // The margins are half of SciPy's ttest_ind(log(a), log(b), equal_var=False).confidence_interval(0.95).
  test.each([
    [[110, 112, 108], 0.03846041, "clear"],
    [[104, 96, 110], 0.15670765, "within-noise"],
  ])("of %j against another's repeats", (values, margin, kind) => {
    const { lead, answer } = judged(...repeated("a", values), ...repeated("b", [100, 101, 98, 103]));
    expect(lead.kind).toBe(kind);
    expect(Math.log((1 + lead.interval[1]) / (1 + lead.share))).toBeCloseTo(margin, 6);
    expect(answer.includes(" tie ")).toBe(kind === "within-noise");
  });

  test("takes in a small lead, however steady the repeats", () => {
    const { lead, notes } = judged(...repeated("a", [101.5, 101.5, 101.6]), ...repeated("b", [100, 100.1, 100]));
    expect([lead.kind, lead.interval[0] > 0]).toEqual(["within-noise", true]);
    expect(notes[0]).toContain("can drift by 2%");
  });

  test("parts two identical servers no more than one time in twenty", () => {
    const { around } = draws(1);
    const side = () => {
      const results = [0, 1, 2].map(() => ({ rps: around(100, 0.05) }));
      return { pattern: "concurrency", results, rps: mean(results.map(({ rps }) => rps)) };
    };
    const trial = () => {
      const [best, runnerUp] = [side(), side()].sort((a, b) => b.rps - a.rps);
      return judgeLead(best, runnerUp, "rps", ({ results }) => results).kind;
    };
    const clear = Array.from({ length: 2000 }, trial).filter((kind) => kind === "clear").length;
    expect(clear).toBeGreaterThan(0);
    expect(clear).toBeLessThanOrEqual(100);
  });
});

test("the Pareto front is the settings that no other beats on both counts", () => {
  const point = fc.tuple(fc.integer({ min: 1, max: 9 }), fc.integer({ min: 1, max: 9 }));
  const points = fc.uniqueArray(point, { minLength: 1, maxLength: 10, selector: String });
  const holds = fc.property(points, (all) => {
    const { settings } = judged(...all.map(([tokensPerS, ms], at) => run(`${at}`, 4, tokensPerS, ms)));
    const isBeaten = (own) => all.some((other) => other !== own && other[0] >= own[0] && other[1] <= own[1]);
    expect(settings.map(({ isOnParetoFront }) => isOnParetoFront)).toEqual(all.map((own) => !isBeaten(own)));
  });
  fc.assert(holds, { seed: 1, numRuns: 50 });
});

describe("grouping", () => {
  const names = (...changes) => {
    const { servers, workloads } = buildOverview(changes.map((settings) => run("a", 4, 500, 60, { settings })));
    return [servers, workloads].map((groups) => groups.map(({ name }) => name));
  };
  const dataset = BASE.settings.dataset;
  const completions = "http://gpu:8000/v1/completions";

  test.each([
    [{ seed: 5, workers: 2 }, ["a"], [dataset]],
    [{ url: "http://other:8000/v1/chat/completions" }, ["a, gpu:8000", "a, other:8000"], [dataset]],
    [{ url: completions }, [`a, ${BASE.settings.url}`, `a, ${completions}`], [dataset]],
    [{ url: completions, dataset: "b.json" }, ["a"], [dataset, "b.json"]],
    [{ maxTokens: 9 }, ["a"], [dataset, `${dataset}, answers of 9 tokens`]],
    [{ cancelRate: 0.1 }, ["a"], [`${dataset}, no cancelRate`, `${dataset}, cancelRate 0.1`]],
    [{ temperature: 1 }, ["a"], [`${dataset}, no temperature`, `${dataset}, temperature 1`]],
    [{ turns: 3 }, ["a"], [`${dataset}, no turns`, `${dataset}, turns 3`]],
    [{ inputsPerRequest: 32 }, ["a"], [`${dataset}, no inputsPerRequest`, `${dataset}, inputsPerRequest 32`]],
    [{ sliced: true }, ["a"], [dataset, `${dataset}, in slices`]],
  ])("of a run that differs by %j", (change, servers, workloads) => {
    expect(names({}, change)).toEqual([servers, workloads]);
  });

  test.each([
    [{ url: "http://127.0.0.1:2/v1", temperature: 0 }, {}, ["a"], ["chat"]],
    [{ model: "lora" }, { workload: "tuned" }, ["a"], ["chat", "tuned"]],
    [{ model: "large" }, {}, ["a, m", "a, large"], ["chat"]],
    [{ version: "2" }, {}, ["a, version 1", "a, version 2"], ["chat"]],
    [{}, { commandHash: "def" }, ["a, command abc", "a, command def"], ["chat"]],
    [{ dataset: "b.json" }, {}, ["a"], [`chat, ${dataset}`, "chat, b.json"]],
    [{ maxTokens: 9 }, {}, ["a"], ["chat, no maxTokens", "chat, maxTokens 9"]],
  ])("of an experiment's run that differs by %j and %j", (settings, given, servers, workloads) => {
    const named = (settings, given) => ({
      ...run("a", 4, 500, 60, { settings: { version: "1", maxTokens: null, ...settings } }),
      ...{ server: "a", workload: "chat", commandHash: "abc", ...given },
    });
    const overview = buildOverview([named({}, {}), named(settings, given)]);
    expect(overview).toMatchObject({
      servers: servers.map((name) => ({ name })),
      workloads: workloads.map((name) => ({ name })),
    });
  });

  test("says when one dataset's name hides unlike work", () => {
    const other = run("b", 4, 900, 60, { tokens: { input: 800, output: 200 }, run: { workload: "changed" } });
    expect(judged(run("a", 4, 500, 60), other).notes.slice(-2)).toEqual([
      "The servers did unequal work: a request had 4.00 output tokens on a, and 2.00 on b.",
      expect.stringContaining("Runs on a and b drew different prompts"),
    ]);
  });
});

test("every format has each server's identity and each failure, and users' text stays text", () => {
  const label = "=a|*b* <i>\x1b[2J";
  const settings = { software: "vllm", version: "0.9.1" };
  const failures = [{ server: "dead", workload: "w", load: "l", reason: "It ran out of memory." }];
  const overview = buildOverview([run(label, 4, 500, 60, { settings })], { ...SLO, failures });
  const [text, markdown] = [overviewText(overview), overviewMarkdown(overview)];
  expect(overview.verdict).toBe("invalid");
  for (const each of [text, markdown])
    expect(each).toMatch(/gave no result.*most throughput.*out of memory.*gpu:8000.*vllm 0\.9\.1/s);
  expect(text).not.toContain("\x1b");
  expect(markdown).toContain("| =a\\|\\*b\\* \\<i\\> \\[2J | concurrency 4 |");
  expect(
    parse([OVERVIEW_COLUMNS, ...overviewCsvRows(overview)].map(csvLine).join(""), { columns: true }),
  ).toMatchObject([
    { label: "'=a|*b* <i> [2J", url: BASE.settings.url, ...settings, within_slo: "true", best: "true" },
    { label: "dead", verdict: "failed", reason: "It ran out of memory.", RPS: "" },
  ]);
});

test.each([
  ["http://a.b www.c.d", "http\\://a.b www\\.c.d"],
  ["@team #1 :smile:", "@&#8203;team #&#8203;1 :&#8203;smile:"],
  ["- a\n\n# b", "\\- a #&#8203; b"],
  ["1. ![x](y)", "1\\. !\\[x\\](y)"],
])("Markdown makes no link, mention or list of %j", (text, escaped) => {
  expect(markdownText(text)).toBe(escaped);
});

test.each([
  ["grpc://gpu:8001", "grpc://gpu:8001", true],
  ["http://gpu:8001/v2/models/m/generate_stream", "http://gpu:8001/mii/m", false],
])("Triton's and MII's runs on one server are named by protocol: %s", (tritonUrl, miiUrl, stream) => {
  const runs = [
    { url: tritonUrl, protocol: "triton", version: "0.1.0", stream: true },
    { url: miiUrl, protocol: "mii", version: null, stream },
  ].map((settings) => run(undefined, 4, 100, 10, { settings: { software: "llmbench", ...settings } }));
  const { servers } = buildOverview(runs, SLO);
  expect(servers.map(({ name }) => name)).toEqual(["llmbench@gpu:8001, triton", "llmbench@gpu:8001, mii"]);
});
