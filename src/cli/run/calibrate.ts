import { checkOpenFiles } from "../../bench/open-files.ts";
import {
  type Calibration,
  calibrationHeading,
  calibrationLine,
  calibrationSummary,
} from "../../bench/report/calibration.ts";
import { environment } from "../../bench/report/environment.ts";
import { type CalibrateOptions, calibrate } from "../../bench/run/calibrate.ts";
import { forkMock } from "../../mock/process.ts";
import { EXIT } from "../exit.ts";
import { withMonitor } from "../monitor.ts";
import { jsonText, optionalOutput, readerStream } from "../output/file.ts";

export interface CalibrateFlags extends CalibrateOptions {
  ttft: number;
  gap: number;
  json?: string;
}

export async function runCalibrate(flags: CalibrateFlags): Promise<number> {
  const { tokens, stagger = 0, workers } = flags;
  const levels = [...new Set(flags.concurrency)].sort((a, b) => a - b);
  const json = optionalOutput("--json", flags.json);
  const reader = readerStream([json]);
  checkOpenFiles(levels.at(-1) as number, workers ?? 1);

  const truth = { ttftMs: flags.ttft, gapMs: flags.gap };
  const mock = await forkMock(truth);
  const rows: Calibration[] = [];
  reader.write(calibrationHeading(truth, tokens));
  await withMonitor(async (monitor) => {
    for await (const row of calibrate(mock, truth, { ...flags, concurrency: levels }, monitor)) {
      rows.push(row);
      reader.write(calibrationLine(row));
    }
  }).finally(mock.close);

  if (rows.length > 0) reader.write(calibrationSummary(rows, truth));
  const settings = { ...truth, tokens, staggerS: stagger, workers: workers ?? null };
  json?.replace(jsonText({ schema: 1, rows, settings, environment: environment() }));
  if (rows.length < levels.length) return EXIT.interrupted;
  return rows.some(({ verdict }) => verdict === "invalid") ? EXIT.failed : EXIT.done;
}
