import { execFileSync } from "node:child_process";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { falseAlarms } from "./simulated-runs.ts";
import { record } from "./support.ts";

test("under 0.5% of 1,000 more healthy runs raise a finding", () => {
  const alarms = falseAlarms(20_000, 21_000);
  console.log(`False alarms, by seed: ${alarms.map(({ seed, code }) => `${seed} ${code}`).join(", ") || "none"}`);
  expect(alarms.length).toBeLessThan(5);
});

test("three million records take no more memory than one million", () => {
  const script = `
    import { ReportBuilder } from ${JSON.stringify(packagePath("dist/bench/report/report.js"))};
    const tally = new ReportBuilder();
    const record = ${JSON.stringify(record({ tokenSource: "usage", lag: { sendMs: 0, firstReadMs: 0, worstReadMs: 0 } }))};
    const held = [];
    for (let index = 1; index <= 3e6; index++) {
      const chunksMs = [index + 10, index + 20 + (index % 7)];
      tally.add(Object.assign(record, { index, dueMs: index, sentMs: index, chunksMs, endMs: chunksMs[1] }));
      if (index % 1e6 > 0) continue;
      gc();
      gc();
      held.push(process.memoryUsage().heapUsed + process.memoryUsage().arrayBuffers);
    }
    console.log(JSON.stringify({ held, report: tally.report({ maxErrorRate: 0 }) }));`;
  const output = execFileSync(process.execPath, ["--expose-gc", "--input-type=module", "-e", script]);
  const { held, report } = JSON.parse(output.toString());
  expect(report).toMatchObject({ requests: { completed: 3e6 }, exactPercentiles: false, findings: [] });
  expect(report.e2eMs.p50).toBeCloseTo(23, 1);
  expect(held[0]).toBeLessThan(80e6);
  expect(held[2]).toBeLessThan(held[0]);
});
