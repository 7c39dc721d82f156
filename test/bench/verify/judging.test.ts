import { expect, test } from "vitest";
import { compareRuns } from "../../../src/bench/compare/compare.ts";
import { comparisonJunit, comparisonText } from "../../../src/bench/compare/formats.ts";
import { rankSettings } from "../../../src/bench/overview/ranking.ts";
import { pooledReport } from "../../../src/bench/report/pooled.ts";
import { buildReport } from "../../../src/bench/report/report.ts";
import { splitTables, verificationRows } from "../../../src/bench/report/verification/text.ts";
import { summarizeScores } from "../../../src/bench/report/verification/verification.ts";
import { UNSCORED } from "../../../src/bench/scores.ts";
import { listMisses } from "../../../src/bench/sweep/point.ts";
import { results, side } from "../compare/support.ts";
import { record } from "../support.ts";
import { AFTER, CORRUPT, IDLE, noisyServer, scores, times } from "./support.ts";

const [BF16, FOUR_BITS] = [0.12, 1];
const HIT = { cacheHit: true };

function simulate(seed: number, noise: number, timed = 26) {
  const answers = noisyServer(seed, noise);
  return scores(answers(6, IDLE), answers(timed));
}

const judge = (...groups) => {
  const { outcome, cause } = summarizeScores(scores(...groups));
  return cause ?? outcome;
};

test("rounding noise always agrees, and the noise of 4 bits always differs from the start", () => {
  for (let seed = 0; seed < 40; seed++) {
    expect(summarizeScores(simulate(seed, BF16)).outcome).toBe("agrees");
    expect(summarizeScores(simulate(seed, FOUR_BITS)).cause).toBe("always");
  }
});

test("the interval covers the true agreement 19 times in 20, though answers differ more than tokens would", () => {
  const truth = summarizeScores(simulate(1000, 2, 3000)).agreement.share;
  const intervals = Array.from({ length: 200 }, (_, seed) => summarizeScores(simulate(seed, 2)).agreement.interval);
  const covered = intervals.filter(([low, high]) => low <= truth && truth <= high).length;
  expect(covered).toBeGreaterThanOrEqual(183);
  expect(covered).toBeLessThan(200);
});

test("too little evidence is never a pass", () => {
  const explain = (...groups) => summarizeScores(scores(...groups)).explanation;
  expect(explain()).toMatch(/^Not enough to tell.* 0 different answers/);
  expect(explain(times(6, IDLE), times(15))).toContain("15 different answers");
  expect(explain(times(100, { hash: "same" }))).toContain("Use a dataset of different prompts");
  // A loop has no close calls, so any model would agree with it.
  expect(explain(times(48, { closeCalls: 2, tokens: 128 }))).toContain("close call at only 96 tokens");
  expect(explain(times(13), times(3, { gaps: [0.7, 0.8, 0.9] }))).toContain("too few to rule out chance");
  expect(summarizeScores({ ...scores(times(32)), problem: "The reference failed." }).outcome).toBe("inconclusive");
  expect(judge(times(16))).toBe("agrees");
});

test("a few large gaps raise no alarm in retokenized text, but one does in the server's own tokens", () => {
  const fromText = { source: "text" } as const;
  expect(
    judge(times(29, fromText), times(2, { ...fromText, gaps: [11] }), times(1, { ...fromText, gaps: [3, 9] })),
  ).toBe("agrees");
  expect(judge(times(31, fromText), times(1, { ...fromText, gaps: [11, 5, 3] }))).toBe("always");
  expect(judge(times(31), times(1, { gaps: [11] }))).toBe("always");
});

test("the cause is the condition that holds the wrong answers and fewest others", () => {
  const idle = [...times(6, IDLE), ...times(32, AFTER)];
  expect(judge(idle, times(29), times(3, CORRUPT))).toBe("load");
  expect(judge(idle, times(29), times(3, CORRUPT), times(1, { ...AFTER, ...CORRUPT }))).toBe("always");
  // In the run, every corrupt answer was both loaded and a hit. Only hits that are sent idle tell the two apart.
  const run = [...times(16), ...times(14, HIT), ...times(2, { ...HIT, ...CORRUPT })];
  const idleHits = times(30, { ...AFTER, ...HIT });
  expect(judge(idle, run, idleHits)).toBe("load");
  expect(judge(idle, run, idleHits, times(2, { ...AFTER, ...HIT, ...CORRUPT }))).toBe("cache");
  const [short, early] = [times(16, { promptTokens: 40 }), times(16, { late: false })];
  expect(judge(times(6, IDLE), short, times(16, { promptTokens: 900, ...CORRUPT }))).toBe("context");
  expect(judge(times(6, IDLE), early, times(16, { late: true, ...CORRUPT }))).toBe("late");
  expect(judge(idle, noisyServer(1, 0.7)(32))).toBe("load");
});

test("a cause that only fits best is not stated as certain", () => {
  const { explanation } = summarizeScores(scores(times(6, IDLE), times(31), times(1, CORRUPT)));
  expect(explanation).toMatch(
    /only under load, by the best fit.*loaded 1 of 32, idle 0 of 6.*rule out a fault at any load/,
  );
});

test("other prompt counts are reported as a template, even if the tokens agree", () => {
  const other = { promptDiffers: true, serverPromptTokens: 29 };
  const { cause, explanation } = summarizeScores(scores(times(32, other)));
  expect([cause, explanation]).toEqual(["prompt", expect.stringContaining("29 tokens where the reference has 50")]);
  // A swapped reply brings its own count.
  expect(judge(times(6, IDLE), times(29, { promptDiffers: false }), times(3, { ...other, ...CORRUPT }))).toBe("load");
});

test("a repetition penalty that can't be turned off is no alarm, and no pass", () => {
  expect(judge(times(32, { gaps: [1, 2], avoidedRepeats: 2 }))).toBe("inconclusive");
  expect(judge(times(32, { gaps: [1, 2], avoidedRepeats: 1 }))).toBe("always");
  expect(judge(times(31), times(1, { ...CORRUPT, avoidedRepeats: 3 }))).toBe("always");
});

test("no fault hides behind another, or behind what was left out", () => {
  const other = { promptDiffers: true, serverPromptTokens: 51 };
  const both = summarizeScores(
    scores(times(6, { ...IDLE, ...other }), times(36, other), times(12, { ...other, ...CORRUPT })),
  );
  expect(both.explanation).toMatch(/chat template.*Corrupt answers: loaded 12 of 48, idle 0 of 6/);
  expect(judge(times(40, { promptDiffers: false }), times(8, other))).toBe("prompt");
  expect(judge(times(43), times(5, { gaps: [6] }))).toBe("inconclusive");
  expect(summarizeScores({ ...scores(times(16)), leftOut: { [UNSCORED.empty]: 32 } }).outcome).toBe("inconclusive");
  expect(summarizeScores(scores(times(48, { defect: "garbled" }))).explanation).toMatch(
    /at any load.*not what its token ids spell/,
  );
  expect(summarizeScores(scores(times(48), times(1, { gaps: [9] }))).explanation).toContain("99.9% of tokens");
});

test("a load at which answers go wrong is not held, and wrong answers rank last", () => {
  const underLoad = scores(times(6, IDLE), times(32, CORRUPT));
  expect(listMisses(buildReport([record()], { maxErrorRate: 0, scores: underLoad }), null)).toEqual([
    "answers go wrong under load",
  ]);
  const setting = (finding: string, rps: number) => ({
    verdict: "suspect",
    findings: [finding],
    misses: [],
    pattern: "concurrency",
    rps,
  });
  const [wrong, right] = [setting("output-differs", 9), setting("client-lag", 1)];
  expect(rankSettings([wrong, right] as never, "rps", () => 0)).toEqual([right, wrong]);
});

test("repeats that are each too small pass together", () => {
  const runs = [10, 10].map((count) => buildReport([record()], { maxErrorRate: 0, scores: scores(times(count)) }));
  expect(runs[0]).toMatchObject({ verdict: "suspect", findings: [{ code: "unverified" }, { code: "few-samples" }] });
  const pooled = pooledReport(buildReport([record(), record()], { maxErrorRate: 0 }), runs);
  expect(pooled).toMatchObject({ verdict: "valid", verification: { outcome: "agrees", agreement: { answers: 20 } } });
});

function compare(baseline, candidate) {
  const sideOf = (name, make) =>
    side(
      name,
      results().map((run, at) => {
        const { verdict, findings, verification } = buildReport([record()], { maxErrorRate: 0, scores: make(at) });
        return { ...run, verdict, findings, verification };
      }),
    );
  return compareRuns(sideOf("old", baseline), sideOf("new", candidate), { threshold: 0.05 });
}

test("compare fails a candidate that is further from the reference, however fast", () => {
  const at = (noise: number, seed: number, timed?: number) => (run: number) => simulate(seed + run, noise, timed);
  const worse = compare(at(0.005, 0), at(0.2, 10));
  expect(worse).toMatchObject({
    decision: "regression",
    summary: expect.stringContaining("further from the reference"),
  });
  expect(comparisonText(worse)).toMatch(/Agreement % +\d+\.\d +9\d\.\d +-\d\.\d .* regression/);
  expect(comparisonJunit(worse, false)).toMatch(/name="Agreement"[^>]*>\s*<failure/);
  expect(compare(at(BF16, 0), at(BF16, 10)).decision).toBe("pass");
  expect(compare(at(0.7, 0), at(0.7, 10)).decision).toBe("pass");
  expect(compare(at(FOUR_BITS, 0), at(BF16, 10)).decision).toBe("pass");
  expect(compare(at(BF16, 0, 2), at(BF16, 10, 2)).decision).toBe("inconclusive");
  const oneCorrupt = (run: number) => scores(times(32), times(run === 3 ? 1 : 0, CORRUPT));
  expect(compare(() => scores(times(32)), oneCorrupt).decision).toBe("regression");
  const noisy = { gaps: [0.6, 0.7] };
  const alsoCorrupt = () => scores(times(29, noisy), times(3, { gaps: [0.6, 12] }));
  expect(compare(() => scores(times(32, noisy)), alsoCorrupt).summary).toContain(
    "15 of 160 of the candidate's answers are corrupt",
  );
  const unverified = compare(() => undefined, at(FOUR_BITS, 0));
  expect(unverified).toMatchObject({
    decision: "inconclusive",
    notes: expect.arrayContaining([expect.stringContaining("not compared")]),
  });
});

test("the printed counts add up, and say which answers they cover", () => {
  const given = scores(times(6, IDLE), times(24), times(6, CORRUPT), times(4, { ...AFTER, unscoredTokens: 9 }));
  const verification = summarizeScores(given);
  expect(Object.fromEntries(verificationRows(verification))).toEqual({
    Reference: "m: differs",
    Agreement: expect.stringContaining("of 1,920 tokens in 30 timed answers"),
    "Other tokens": expect.stringContaining("18 wrong"),
    "Made greedy": '32 timed requests ("greedy" in the records): 30 scored, 2 spare',
    Sample: "36 answers: 30 timed, 6 sent idle before the load; 4 more after it, only to find the cause",
  });
  const [[, ...rows]] = splitTables(verification);
  expect(rows.slice(0, 3).map((row) => row.slice(0, 3))).toEqual([
    ["whole sample", "36", "2,304"],
    ["idle", "6", "384"],
    ["loaded", "30", "1,920"],
  ]);
  expect(verification.explanation).toContain("loaded 6 of 30, idle 0 of 10, counting the 4 sent after the load.");
});

test("an interval from two answers uses Student's exact t", () => {
  // With one degree of freedom, t is Cauchy. If all of n tokens agree, Wilson's interval starts at n / (n + t^2).
  const t = Math.tan(0.475 * Math.PI);
  expect(summarizeScores(scores(times(2))).agreement.interval[0]).toBeCloseTo(128 / (128 + t ** 2), 3);
});
