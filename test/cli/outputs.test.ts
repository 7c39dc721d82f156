import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { buildReport } from "../../src/bench/report/report.ts";
import { RunOutputs } from "../../src/cli/output/runs.ts";
import { record, scratchFolder } from "../bench/support.ts";

test("several runs get a row each as they end, and one result for all", () => {
  const quiet = vi.spyOn(process.stdout, "write").mockReturnValue(true);
  onTestFinished(() => quiet.mockRestore());
  const folder = scratchFolder();
  const [csv, json, records] = ["r.csv", "r.json", "r.jsonl"].map((name) => join(folder, name));
  const lines = (path) => readFileSync(path, "utf8").trimEnd().split("\n");
  const outputs = new RunOutputs({ csv, json, records, runs: 2, maxErrorRate: 0, slowAfter: 10 }, {});
  const about = { model: "m", dataset: "d", concurrency: 1, setup: [], settings: {}, options: { maxErrorRate: 0 } };

  const results = [100, 300].map((endMs, at) => {
    const one = record({ endMs, chunksMs: [endMs / 2, endMs] });
    outputs.begin(about);
    outputs.record(one);
    expect(lines(records)).toHaveLength(at + 1);
    const result = { ...about, report: buildReport([one], about.options), target: [], context: { settings: { at } } };
    outputs.save(result);
    expect(lines(csv)).toHaveLength(at + 2);
    return result;
  });

  expect(outputs.finish(results)).toBe(0);
  expect(lines(csv)).toHaveLength(3);
  expect(lines(records).map((line) => JSON.parse(line).closing.context.settings.at)).toEqual([0, 1]);
  expect(JSON.parse(readFileSync(json, "utf8"))).toMatchObject({
    schema: 1,
    verdict: "valid",
    requests: { sent: 2, completed: 2 },
    durationS: 0.4,
    rps: expect.closeTo(5),
    outputTokensPerS: expect.closeTo(10),
    inFlight: { mean: expect.closeTo(1), peak: 1 },
    ttftMs: { min: 50, p50: 100, max: 150 },
    runs: [
      { schema: 1, rps: 10 },
      { schema: 1, durationS: 0.3, settings: { at: 1 } },
    ],
  });
});
