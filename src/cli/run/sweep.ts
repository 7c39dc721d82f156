import { join } from "node:path";
import { DEFAULT_DATASET } from "../../bench/datasets/dataset.ts";
import { sweepPage } from "../../bench/html/sweep.ts";
import type { Monitor } from "../../bench/run/monitor.ts";
import { DEFAULT_ENGINE_CONCURRENCY, type ServerBenchmarkOptions } from "../../bench/run/options.ts";
import type { Benchmark, RunListener } from "../../bench/run/run.ts";
import { type SweepListener, sweepBenchmark } from "../../bench/run/sweep.ts";
import { highestLoad, planSweep, type SweepOptions } from "../../bench/run/sweep-plan.ts";
import type { RunResult } from "../../bench/saved/run-result.ts";
import { SWEEP_COLUMNS, sweepCsvCells, sweepMarkdown, sweepText } from "../../bench/sweep/formats.ts";
import type { Axis, Point, Sweep } from "../../bench/sweep/types.ts";
import { EXIT } from "../exit.ts";
import { refuseSwappedDataset } from "../flags/dataset.ts";
import { type EngineFlags, toPipelineOptions } from "../flags/engine.ts";
import type { ResultFlags } from "../flags/results.ts";
import { withMonitor } from "../monitor.ts";
import { CsvFile } from "../output/csv-file.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output/file.ts";
import { RecordWriter } from "../output/record-writer.ts";
import { ResultsFolder } from "../output/results-folder.ts";
import { emptyFolder, Saver } from "../output/saving.ts";

export type SweepFlags = SweepOptions &
  Omit<ResultFlags, "slo"> &
  Omit<ServerBenchmarkOptions, "url"> &
  EngineFlags & { url?: string };

/** Saves and prints a sweep. The constructor checks every path. */
class SweepOutputs implements SweepListener {
  readonly #flags: SweepFlags;
  readonly #axis: Axis;
  readonly #csv: CsvFile;
  readonly #json: OutputFile | undefined;
  readonly #html: OutputFile | undefined;
  readonly #markdown: OutputFile | undefined;
  /** How many runs each load has had. */
  readonly #runs = new Map<number, number>();
  readonly #saver = new Saver();
  readonly #folder: ResultsFolder;
  /** Of the point being measured. */
  #writer: RecordWriter | undefined;

  constructor(flags: SweepFlags, axis: Axis) {
    this.#flags = flags;
    this.#axis = axis;
    this.#csv = new CsvFile(flags.csv, SWEEP_COLUMNS, flags.append);
    this.#json = optionalOutput("--json", flags.json);
    this.#html = optionalOutput("--html", flags.html);
    this.#markdown = optionalOutput("--markdown", flags.markdown);
    OutputFile.checkDistinct(this.#files, { "the dataset": flags.dataset });
    if (flags.records !== undefined) emptyFolder("--records", flags.records);
    this.#folder = new ResultsFolder("sweep", flags);
  }

  beginPoint(load: number): RunListener {
    const folder = this.#flags.records;
    const run = (this.#runs.get(load) ?? 0) + 1;
    this.#runs.set(load, run);
    const name = `${this.#axis}-${load}${run > 1 ? `-run${run}` : ""}.jsonl`;
    const asked = optionalOutput("--records", folder && join(folder, name));
    return {
      begin: (about) => {
        this.#writer = new RecordWriter([asked, this.#folder.file(name)], this.#saver);
        this.#writer.begin(about);
      },
      record: (record) => this.#writer?.record(record),
    };
  }

  endPoint(result: RunResult, point: Point | undefined): void {
    this.#writer?.end(result);
    const cells = point && sweepCsvCells(this.#axis, point, result);
    if (cells) this.#saver.attempt(this.#csv, (file) => file.addRow(cells));
  }

  end(sweep: Sweep): void {
    if (sweep.points.length === 0) return;
    for (const json of [this.#json, this.#folder.file("sweep.json")])
      this.#saver.attempt(json, (file) => file.replace(jsonText(sweep)));
    this.#saver.attempt(this.#html, (file) => file.replace(sweepPage(sweep)));
    this.#saver.attempt(this.#markdown, (file) => file.replace(sweepMarkdown(sweep)));
    this.#saver.announce(this.#files, this.#folder.saved);
    readerStream(this.#files).write(sweepText(sweep));
  }

  /** Under an SLO, a load that fails is part of the answer, so it does not fail the command. */
  exitStatus({ points, objective, best, interrupted }: Sweep): number {
    if (interrupted) return EXIT.interrupted;
    const has = (verdict: string) => points.some(({ result }) => result.verdict === verdict);
    const isAnswered = objective ? best !== null : !has("invalid");
    return isAnswered && !(this.#flags.strict && has("suspect")) && !this.#saver.hasFailed ? EXIT.done : EXIT.failed;
  }

  get #files(): (OutputFile | undefined)[] {
    return [this.#csv, this.#json, this.#html, this.#markdown];
  }
}

async function openBenchmark(model: string | undefined, flags: SweepFlags, monitor: Monitor): Promise<Benchmark> {
  if (model === undefined) {
    const { openServerBenchmark } = await import("../../bench/run/server.ts");
    return openServerBenchmark({ ...flags, url: flags.url as string }, monitor);
  }
  if (flags.dataset !== undefined) refuseSwappedDataset("sweep", flags.dataset, model, flags.dummyWeights);
  const { openEngineBenchmark } = await import("../../bench/run/engine.ts");
  const { dataset = DEFAULT_DATASET, concurrency = [1] } = flags;
  const maxBatchSize = flags.maxBatchSize ?? Math.max(DEFAULT_ENGINE_CONCURRENCY, highestLoad(concurrency));
  const engineOptions = toPipelineOptions({ ...flags, maxBatchSize });
  return openEngineBenchmark(model, engineOptions, { ...flags, dataset, reusesRecords: true }, monitor);
}

/** Sweeps `model` in this process, or else the server at `--url`. */
export function runSweep(model: string | undefined, flags: SweepFlags): Promise<number> {
  const plan = planSweep(flags);
  const outputs = new SweepOutputs(flags, plan.axis);
  // When the sweep picks the number of requests, a small file is reused rather than refused.
  const repeat = flags.repeat ?? flags.numPrompts === undefined;
  return withMonitor(async (monitor) => {
    const benchmark = await openBenchmark(model, { ...flags, repeat }, monitor);
    try {
      return outputs.exitStatus(await sweepBenchmark(benchmark, plan, flags, monitor, outputs));
    } finally {
      await benchmark.close();
    }
  });
}
