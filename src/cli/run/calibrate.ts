import { checkOpenFiles } from "../../bench/open-files.ts";
import {
  type Calibration,
  calibrationHeading,
  calibrationLine,
  calibrationOf,
  calibrationSummary,
} from "../../bench/report/calibration.ts";
import { environment } from "../../bench/report/environment.ts";
import { forkMock, type MockProcess } from "../../mock/process.ts";
import type { CalibrateFlags } from "../calibrate.ts";
import { EXIT } from "../exit.ts";
import { measure } from "../measure/measure.ts";
import { openServer } from "../measure/server-subject.ts";
import { jsonText, optionalOutput, readerStream } from "../output/file.ts";
import { type ProgressDisplay, withProgress } from "../progress-display.ts";
import { VERSION } from "../version.ts";

const TIMEOUT_S = 120;
/** As `stress` has them by default, but for the timeout. */
const SERVER = { keepAlive: true, stream: true, ignoreEos: true, shuffle: true, cacheBust: true, timeout: TIMEOUT_S };
const RUN = { warmup: 0, seed: 0, maxErrorRate: 0 };

/** Ends early on Ctrl-C, without the row that it cut short. */
async function* calibrations(flags: CalibrateFlags, levels: number[], mock: MockProcess, display: ProgressDisplay) {
  const { ttft: ttftMs, gap: gapMs, tokens: maxTokens, stagger, workers } = flags;
  const subject = await openServer({ ...SERVER, url: mock.url, maxTokens: 1 }, display);
  for (const concurrency of levels) {
    await mock.takeStats();
    const { report } = await measure(subject, { ...RUN, concurrency, maxTokens, stagger, workers }, { display });
    if (report.interrupted) return;
    yield calibrationOf(concurrency, report, { ttftMs, gapMs }, (await mock.takeStats()).lateness);
  }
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
  await withProgress(async (display) => {
    for await (const row of calibrations(flags, levels, mock, display)) {
      rows.push(row);
      reader.write(calibrationLine(row));
    }
  }).finally(mock.close);

  if (rows.length > 0) reader.write(calibrationSummary(rows, truth));
  const settings = { ...truth, tokens, staggerS: stagger, workers: workers ?? null };
  json?.replace(jsonText({ schema: 1, rows, settings, environment: { llmbench: VERSION, ...environment() } }));
  if (rows.length < levels.length) return EXIT.interrupted;
  return rows.some(({ verdict }) => verdict === "invalid") ? EXIT.failed : EXIT.done;
}
