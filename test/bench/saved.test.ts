import { gzipSync } from "node:zlib";
import { describe, expect, test } from "vitest";
import { DefinitionAccumulator } from "../../src/bench/report/definitions.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { groupIntoRuns, surveyParts } from "../../src/bench/saved/parts.ts";
import { RecordFile } from "../../src/bench/saved/record-file.ts";
import { groupRepeats } from "../../src/bench/saved/run-groups.ts";
import { SavedRun } from "../../src/bench/saved/saved-run.ts";
import { BATCHERS, runOnBatcher } from "./simulated-runs.ts";
import { asSaved, jsonLines, record, scratchFile } from "./support.ts";

const ORIGIN_MS = 1_800_000_000_000;
const WHOLE = runOnBatcher({ count: 120, concurrency: 12, input: 100, output: 20, spread: 0.3 }, BATCHERS.GPU);

async function reported(...contents: (string | Buffer)[]) {
  const files = contents.map((content, at) => new RecordFile(scratchFile(content, `${at}.jsonl`)));
  const warnings: string[] = [];
  const runs = groupIntoRuns(await surveyParts(files, (warning) => warnings.push(warning))).map(
    (run) => new SavedRun(run, {}),
  );
  for (const file of files)
    for await (const each of file.records())
      runs.find(({ parts }) => parts.some(({ run }) => run.id === each.run.id)).add(each);
  const reports = runs.map((run) => run.result().report);
  const findings = Object.fromEntries(reports[0].findings.map(({ code, message }) => [code, message]));
  return {
    warnings: warnings.join("\n"),
    reports,
    report: reports[0],
    findings,
    groups: groupRepeats(runs.map(({ setup }) => setup)),
  };
}

/** A third of WHOLE, by a process whose zero came `earlyMs` before the run's, and whose clock is `aheadMs` fast. */
function shard(index: number, { earlyMs = 0, aheadMs = 0, ...identity } = {}) {
  const run = {
    ...WHOLE[0].run,
    id: `shard ${index}`,
    planned: 40,
    concurrency: 4,
    shard: { index, count: 3 },
    originMs: ORIGIN_MS - earlyMs + aheadMs,
    serverClockAheadMs: { min: -aheadMs - 25, max: -aheadMs + 25 },
    ...identity,
  };
  const own = (ms: number) => ms + earlyMs;
  const records = WHOLE.filter((each) => each.index % 3 === index).map(
    ({ dueMs, sentMs, endMs, chunksMs, ...rest }) => {
      return { ...rest, run, dueMs: own(dueMs), sentMs: own(sentMs), endMs: own(endMs), chunksMs: chunksMs.map(own) };
    },
  );
  return jsonLines(asSaved(records));
}

function nearly(value: object) {
  return JSON.parse(JSON.stringify(value), (_, each) => (typeof each === "number" ? expect.closeTo(each, 2) : each));
}

const WHOLE_REPORT = buildReport(WHOLE, { maxErrorRate: 0 });

/** Gives a file's first record an opening with these settings. */
function withSettings(content: string, settings: object) {
  const opening = { model: "m", dataset: "d", setup: [], options: { maxErrorRate: 0 }, settings };
  return content.replace(/.*/, (line) => JSON.stringify({ ...JSON.parse(line), opening }));
}

test.each([
  [{ workers: 2, timeoutS: 9 }, []],
  [{ url: "http://b" }, ["a", "b"]],
  [{ model: "other" }, ["a, m", "a, other"]],
  [{ label: "tuned" }, ["a", "tuned"]],
  [{ stream: false }, ["a, stream true", "a, stream false"]],
])("runs are pooled only if they are repeats: %j", async (change, names) => {
  const run = (at, more = {}) =>
    withSettings(shard(0, { id: `${at}`, shard: undefined, originMs: ORIGIN_MS + 1e5 * at }), {
      url: "http://a",
      model: "m",
      stream: true,
      ...more,
    });
  const { groups } = await reported(run(0), run(1, change), run(2));
  expect(groups).toMatchObject(
    names.length > 0
      ? [
          { name: names[0], runs: [0, 2] },
          { name: names[1], runs: [1] },
        ]
      : [{ runs: [0, 1, 2] }],
  );
});

describe("shards", () => {
  test("of two servers are two runs", async () => {
    const files = ["http://a", "http://b"].flatMap((url) =>
      [0, 1, 2].map((index) => withSettings(shard(index, { id: url + index }), { url })),
    );
    const { reports, groups } = await reported(...files);
    expect([reports.map(({ requests }) => requests.sent), groups.length]).toEqual([[120, 120], 2]);
  });

  test("merge into the metrics of the whole, in any order and any split into files", async () => {
    const [a, b, c] = [shard(0), shard(1, { earlyMs: 64 }), shard(2, { earlyMs: 16 })];
    for (const files of [[c, a, b], [b + c + a]])
      expect((await reported(...files)).reports).toEqual([nearly(WHOLE_REPORT)]);
    expect(WHOLE_REPORT.verdict).toBe("valid");
  });

  test("that are missing are named", async () => {
    const { report, findings } = await reported(shard(0), shard(2));
    expect(report).toMatchObject({ verdict: "suspect", interrupted: false, requests: { sent: 80 } });
    expect(findings["missing-shard"]).toContain("Shard 1 of 3 is missing");
    expect((await reported(shard(1))).findings["missing-shard"]).toContain("Shards 0, 2 of 3 are missing");
  });

  test("count once if given twice, and are refused if run twice", async () => {
    const { report, warnings } = await reported(shard(0), shard(1), shard(2), shard(1));
    expect(report).toEqual(nearly(WHOLE_REPORT));
    expect(warnings).toMatch(/3\.jsonl: skipped 40 lines with a record that was given twice/);
    await expect(reported(shard(0), shard(1), shard(2), shard(1, { id: "retry" }))).rejects.toThrow(
      /Shard 1\/3 is here more than once.*\n.*1\.jsonl.*\n.*3\.jsonl/,
    );
  });

  test("are refused if they ran under unlike loads", async () => {
    const withLast = (identity) => reported(shard(0), shard(1), shard(2, identity));
    const unlike = {
      "--concurrency": { concurrency: 6 },
      "rate or stagger": { load: { kind: "rate", perS: 5, burstiness: 1 } },
      "--duration": { durationMs: 9000 },
    };
    for (const [flag, identity] of Object.entries(unlike))
      await expect(withLast(identity)).rejects.toThrow(`2.jsonl) ran with another ${flag} than shard 0`);
    expect((await withLast({ concurrency: 3 })).reports).toHaveLength(1);
  });

  test.each([
    ["start times", (turn) => ({ startAtMs: ORIGIN_MS + turn })],
    ["turns of --runs", () => ({})],
    ["workloads", (turn) => ({ workload: `workload ${turn}` })],
  ])("of different %s are different runs", async (_, identityOf) => {
    const turns = (index) =>
      [0, 1].map((turn) =>
        shard(index, { id: `${index} ${turn}`, originMs: ORIGIN_MS + 1e5 * turn, ...identityOf(turn) }),
      );
    const { reports } = await reported(...[0, 1, 2].map((index) => turns(index).join("")));
    expect(reports).toEqual([nearly(WHOLE_REPORT), nearly(WHOLE_REPORT)]);
  });

  test("with a skewed clock are merged by the server's, and flagged", async () => {
    const { report, findings } = await reported(shard(0), shard(1, { aheadMs: 3_600_000 }), shard(2));
    expect(findings["clock-skew"]).toContain("Shard 0's clock was 3,600.00 s behind shard 1's");
    expect(report).toEqual(nearly({ ...WHOLE_REPORT, verdict: "suspect", findings: report.findings }));
  });

  test("that start apart are flagged, with what is known of the cause", async () => {
    const late = { originMs: ORIGIN_MS + 5000 };
    const known = await reported(shard(0), shard(1), shard(2, late));
    expect(known.findings["clock-skew"]).toContain("Shard 2 started 5.00 s after shard 0, though their clocks agree");
    const unknown = await reported(shard(0), shard(1), shard(2, { ...late, serverClockAheadMs: undefined }));
    expect(unknown.findings["clock-skew"]).toContain("Either it was late or the clocks are skewed");
  });
});

describe("a file", () => {
  const text = jsonLines(asSaved(WHOLE));

  test.each([
    ["Windows line ends and a byte order mark", `\uFEFF${text.replaceAll("\n", "\r\n")}`, /^$/],
    ["empty lines and no last line end", text.replaceAll("\n", "\n\n").trimEnd(), /^$/],
    ["kubectl's prefixes", text.replace(/^\{/gm, "[pod/load-0/stress] {"), /^$/],
    ["those, and a later key named v", text.replace(/^\{(.*)\}$/gm, '[pod] {$1,"new":{"v":0}}'), /^$/],
    ["keys of a later version", text.replaceAll('"index"', '"new":{"a":1},"index"'), /^$/],
    ["a log's other lines", `Warming up\n${text}Verdict valid\n`, /2 lines with no record \(the first at line 1\)/],
  ])("with %s gives the clean file's result", async (_, content, warning) => {
    const { report, warnings } = await reported(content);
    expect(report).toEqual(WHOLE_REPORT);
    expect(warnings).toMatch(warning);
  });

  test("cut off in a line reports the rest, even with another joined to it", async () => {
    const cut = text.slice(0, -30);
    const { report, findings, warnings } = await reported(cut);
    expect(report).toMatchObject({ verdict: "suspect", interrupted: true, requests: { completed: 119 } });
    expect(findings["cut-off"]).toContain("cut off after 119 requests of 120 planned");
    expect(warnings).toContain("skipped 1 line with a record that is cut off or is not JSON (line 120)");
    const { reports } = await reported(cut + text.replaceAll('"id":"run"', '"id":"next"'));
    expect(reports.map(({ requests }) => requests.sent)).toEqual([119, 120]);
  });

  test("of a timed run is known to be whole only by its closing", async () => {
    const timed = asSaved(WHOLE.map((each) => ({ ...each, run: { ...each.run, planned: 0 } })));
    expect((await reported(jsonLines(timed))).report.verdict).toBe("valid");
    expect((await reported(jsonLines(timed.slice(0, 50)))).findings["cut-off"]).toContain("cut off after 50 requests,");
    expect((await reported(jsonLines(timed.slice(50)))).findings["cut-off"]).toContain("has 70 of the 120 records");
  });

  test.each([
    ["batch,RPS\n1,2\n", /0\.jsonl has no records: give a file that llmbench saved with --records/],
    [JSON.stringify(WHOLE[0], null, 2), /JSON Lines/],
    [JSON.stringify(WHOLE), /JSON Lines/],
    [gzipSync(text), /not UTF-8/],
    [Buffer.from(`\uFEFF${text}`, "utf16le"), /not UTF-8/],
    [jsonLines([record(), record({ v: 2 })]), /0\.jsonl, line 2, has version 2/],
    [jsonLines([record({ chunksMs: [1, "2"] })]), /line 1, has a bad "chunksMs"/],
    [jsonLines([record({ outcome: "failed" })]), /bad "error"/],
    [jsonLines([record({ endMs: 1e300 })]), /bad "endMs"/],
    [jsonLines([record({ v: "1" })]), /bad "v"/],
    [jsonLines([record({ run: null })]), /bad "run"/],
    [jsonLines([record({ run: { ...record().run, load: undefined } })]), /line 1, .* saved before format 1/],
  ])("that is bad is refused with the cause (%#)", async (content, message) => {
    await expect(reported(content)).rejects.toMatchObject({
      name: "InputError",
      message: expect.stringMatching(message),
    });
  });
});

test("other tools' definitions differ as worked out by hand", () => {
  const tally = new DefinitionAccumulator();
  tally.add(record({ dueMs: -50, chunksMs: [100, 120, 160], endMs: 165, outputTokens: 6, askedTokens: 6 }));
  const means = ({ rps, ttftMs, tpotMs, itlMs, e2eMs }) => [
    1000 / rps,
    ttftMs.mean,
    tpotMs?.mean,
    itlMs.mean,
    e2eMs.mean,
  ];
  expect(Object.values(tally.metrics()).map(means)).toEqual([
    [expect.closeTo(165), 100, 12, 30, 160],
    [160, 100, undefined, 12, 160],
    [expect.closeTo(165), 100, expect.closeTo(160 / 6), 12, 165],
    [expect.closeTo(165), 100, 15, 30, 160],
  ]);
});
