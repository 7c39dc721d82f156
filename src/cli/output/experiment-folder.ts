// An experiment's folder: experiment.json, logs/ for the servers, and runs/ with each run's records and result.
import { mkdirSync, rmSync } from "node:fs";
import { dirname, join, parse, resolve, sep } from "node:path";
import { lock } from "proper-lockfile";
import type { Overview } from "../../bench/overview/types.ts";
import type { RequestRecord } from "../../bench/record.ts";
import type { ExperimentRun, ExperimentStore } from "../../bench/run/experiment.ts";
import type { JsonResult, RunDescription, RunResult } from "../../bench/saved/run-result.ts";
import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { causeOf, jsonText, OutputFile } from "./file.ts";
import { RecordWriter } from "./record-writer.ts";
import { ResultFiles } from "./result-files.ts";
import { nameFolder, slugOf } from "./results-folder.ts";

/** A lock that a killed process left is taken over after `stale` ms, which is within the retries. */
const LOCK = { stale: 5000, update: 1000, retries: { retries: 28, factor: 1, minTimeout: 250 } };
/** llmbench's own words and numbers, which must stay whole even if a value from the environment happens to be in them. */
const OWN_KEYS = new Set([
  "run",
  "chunksMs",
  "label",
  "kind",
  "protocol",
  "outcome",
  "cause",
  "tokenSource",
  "inputSource",
]);

function hideInData<T>(data: T, hide: (text: string) => string): T {
  if (typeof data === "string") return hide(data) as T;
  if (Array.isArray(data)) return data.map((item) => hideInData(item, hide)) as T;
  if (!isObject(data)) return data;
  return Object.fromEntries(
    Object.entries(data).map(([key, value]) => [key, OWN_KEYS.has(key) ? value : hideInData(value, hide)]),
  ) as T;
}

export class ExperimentFolder implements ExperimentStore {
  /** Absolute, since the working directory changes. */
  readonly path: string;
  /** As the user would write it. */
  readonly name: string;
  readonly #hide: (text: string) => string;

  constructor(resultsDir: string, file: string, hide: (text: string) => string) {
    this.name = join(resultsDir, slugOf(parse(file).name)) + sep;
    this.path = resolve(this.name);
    this.#hide = hide;
  }

  /** Makes the folder, and keeps any other process out of it until the returned function is called. */
  async lock(): Promise<() => Promise<void>> {
    const onCompromised = () => {
      throw new Error(`Lost the lock on ${this.name}, so another run may be writing there. Run again to resume.`);
    };
    try {
      mkdirSync(join(this.path, "runs"), { recursive: true });
      return await lock(this.path, { ...LOCK, lockfilePath: join(this.path, ".lock"), onCompromised });
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === "ELOCKED")
        throw new InputError(`Another llmbench run is using ${this.name}. Wait for it, or give another --results-dir.`);
      throw new InputError(`Can't keep results in ${this.name}: ${causeOf(error)}. Give another --results-dir.`);
    }
  }

  recordsPath({ cell: { server, workload, load, fingerprint }, repeat }: ExperimentRun): string {
    const name = [...[server, workload, load].map((label) => slugOf(label, 18)), fingerprint, repeat].join("_");
    return join(this.path, "runs", name, "records.jsonl");
  }

  logPath(server: string): string {
    return join(this.path, "logs", `${nameFolder(server)}.log`);
  }

  forget(run: ExperimentRun): void {
    rmSync(dirname(this.recordsPath(run)), { recursive: true, force: true });
  }

  write(run: ExperimentRun) {
    this.forget(run);
    mkdirSync(dirname(this.recordsPath(run)));
    const file = new OutputFile("the records", this.recordsPath(run));
    // Even an empty file shows that the run was tried.
    file.stream("");
    const files = new ResultFiles();
    const writer = new RecordWriter([file], files);
    return {
      begin: (about: RunDescription) => writer.begin(hideInData(about, this.#hide)),
      record: (record: RequestRecord) => writer.record(hideInData(record, this.#hide)),
      end: (result: RunResult) => {
        writer.end(hideInData(result, this.#hide));
        if (files.hasFailed) throw new Error("The run's records could not be saved.");
      },
      close: () => file.close(),
    };
  }

  saveResult(run: ExperimentRun, result: JsonResult): void {
    new OutputFile("the result", join(dirname(this.recordsPath(run)), "result.json")).replace(jsonText(result));
  }

  saveOverview(overview: Overview, files: ResultFiles): void {
    files.replace(new OutputFile("the summary", join(this.path, "experiment.json")), () => jsonText(overview));
  }
}
