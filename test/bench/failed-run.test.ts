// An experiment goes on after a run fails, so a failure must leave nothing behind on the progress display.
import { expect, onTestFinished, test } from "vitest";
import { parseSyntheticDataset } from "../../src/bench/datasets/synthetic.ts";
import { reportSavedRuns } from "../../src/bench/run/report.ts";
import { runBenchmark } from "../../src/bench/run/run.ts";
import { openServerBenchmark } from "../../src/bench/run/server.ts";
import { RecordFile } from "../../src/bench/saved/record-file.ts";
import { startMock } from "../../src/mock/mock.ts";
import { scratchFile } from "./support.ts";

async function checkWithoutKey(monitor) {
  const mock = await startMock({ apiKey: "needed" });
  onTestFinished(mock.close);
  await openServerBenchmark({ url: mock.url, timeout: 60, keepAlive: true }, monitor);
}

const readDamagedRecords = (monitor) =>
  reportSavedRuns([new RecordFile(scratchFile('{"v":1}', "a.jsonl"))], {}, monitor);

function failInWarmUp(monitor) {
  const benchmark = {
    dataset: parseSyntheticDataset("random:in=4,out=4"),
    defaultConcurrency: 1,
    workloadOptions: () => ({ form: "text" }),
    async send(_, begin) {
      begin({ model: "m", heading: [], settings: {} });
      throw new Error("A sending thread failed");
    },
  };
  return runBenchmark(benchmark, { numPrompts: 1, warmup: 1, seed: 0 }, monitor);
}

test.each([
  ["Checking the server", checkWithoutKey],
  ["Checking the records", readDamagedRecords],
  ["Warming up", failInWarmUp],
])("a failure ends the wait '%s'", async (label, fail) => {
  const isWaiting = {};
  const monitor = {
    catchInterrupt: () => new AbortController().signal,
    beginWait(name) {
      isWaiting[name] = true;
      return () => (isWaiting[name] = false);
    },
  };
  await expect(fail(monitor)).rejects.toThrow();
  expect(isWaiting).toEqual({ [label]: false });
});
