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
import { jsonText, optionalOutput } from "../output/file.ts";
import { RecordWriter } from "../output/record-writer.ts";
import { ResultFiles } from "../output/result-files.ts";
import { emptyFolder, ResultsFolder } from "../output/results-folder.ts";

export type SweepFlags = SweepOptions &
  Omit<ResultFlags, "slo"> &
  Omit<ServerBenchmarkOptions, "url"> &
  EngineFlags & { url?: string };

/** Saves and prints a sweep. The constructor checks every path. */
class SweepOutputs implements SweepListener {
  readonly #flags: SweepFlags;
  readonly #axis: Axis;
  /** How many runs each load has had. */
  readonly #runs = new Map<number, number>();
  readonly #files: ResultFiles;
  readonly #folder: ResultsFolder;
  /** Of the point being measured. */
  #writer: RecordWriter | undefined;

  constructor(flags: SweepFlags, axis: Axis) {
    this.#flags = flags;
    this.#axis = axis;
    // Here --records names a folder.
    this.#files = new ResultFiles({ ...flags, records: undefined }, { "the dataset": flags.dataset }, SWEEP_COLUMNS);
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
        this.#writer = new RecordWriter([asked, this.#folder.file(name)], this.#files);
        this.#writer.begin(about);
      },
      record: (record) => this.#writer?.record(record),
    };
  }

  endPoint(result: RunResult, point: Point | undefined): void {
    this.#writer?.end(result);
    if (point) this.#files.attempt(this.#files.csv, (csv) => csv.addRows([sweepCsvCells(this.#axis, point, result)]));
  }

  end(sweep: Sweep): void {
    if (sweep.points.length === 0) return;
    const json = () => jsonText(sweep);
    this.#files.replace(this.#folder.file("sweep.json"), json);
    this.#files.save({ json, html: () => sweepPage(sweep), markdown: () => sweepMarkdown(sweep) });
    this.#files.announce(this.#folder.saved);
    this.#files.print(sweepText(sweep));
  }

  /** Under an SLO, a load that fails is part of the answer, so it does not fail the command. */
  exitStatus({ points, objective, best, interrupted }: Sweep): number {
    if (interrupted) return EXIT.interrupted;
    const has = (verdict: string) => points.some(({ result }) => result.verdict === verdict);
    const isAnswered = objective ? best !== null : !has("invalid");
    return isAnswered && !(this.#flags.strict && has("suspect")) && !this.#files.hasFailed ? EXIT.done : EXIT.failed;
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
