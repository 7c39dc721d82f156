import { describeConcurrency } from "../load-words.ts";
import { type RequestRecord, type RunIdentity, shiftRecord } from "../record.ts";
import { DefinitionAccumulator } from "../report/definitions.ts";
import type { Caveat } from "../report/findings/findings.ts";
import { labelOf } from "../report/labels.ts";
import { ReportBuilder, type ReportOptions } from "../report/report.ts";
import { mergeScores } from "../scores.ts";
import { counted, grouped, listSome, type Row } from "../words.ts";
import { type Alignment, alignParts } from "./clocks.ts";
import { findSettings, type Part } from "./parts.ts";
import type { RunSetup } from "./run-groups.ts";
import type { RunDescription, RunResult } from "./run-result.ts";

const MISSING_SHOWN = 12;

function describeLoss(part: Part): string | undefined {
  const { closing, file, records, run } = part;
  const name = run.shard ? `Shard ${run.shard.index} (${file})` : `The run in ${file}`;
  if (closing && records < closing.records)
    return `${name} has ${grouped(records)} of the ${counted(closing.records, "record")} that it saved.`;
  if (closing) return undefined;
  const plan = run.planned > 0 ? ` of ${grouped(run.planned)} planned` : "";
  return `${name} is cut off after ${counted(records, "request")}${plan}, as by a crash.`;
}

function missingShards(parts: Part[]): string | undefined {
  const { count = parts.length } = parts[0]?.run.shard ?? {};
  if (count === parts.length) return undefined;
  const present = new Set(parts.map(({ run }) => run.shard?.index));
  const missing = Array.from({ length: count }, (_, index) => index).filter((index) => !present.has(index));
  const names = listSome(missing.map(String), MISSING_SHOWN);
  return (
    `${missing.length > 1 ? `Shards ${names} of ${count} are` : `Shard ${names} of ${count} is`} missing, so counts ` +
    "and rates are only part of the load's. Give every shard's records, made with the same flags."
  );
}

function describeSetup(parts: Part[], { concurrency, planned }: RunIdentity): Row[] {
  const { run, opening } = parts[0] as Part;
  const load = concurrency > 0 ? describeConcurrency(concurrency, planned || Infinity) : "concurrency unlimited";
  // The opening is lost when the start of the file is, as in a rotated log.
  const rows: Row[] = opening?.setup ?? [["Workload", `${run.workload}, ${load}`]];
  if (!run.shard) return rows;
  // A shard describes itself as a part "of" the whole load.
  const whole = rows.map(([label, value]): Row => [label, value.replace(/shard \d+\/\d+( \(.*?\))? of /, "")]);
  return [...whole, ["Shards", `${parts.length} of ${run.shard.count}`]];
}

/** One run, put together again from the records of its parts. */
export class SavedRun {
  readonly parts: Part[];
  readonly about: RunDescription;
  readonly identity: RunIdentity;
  readonly #alignment: Alignment;
  readonly #shiftsMs: Map<string, number>;
  readonly #builder: ReportBuilder;
  readonly #definitions = new DefinitionAccumulator();

  /** `asked` replaces the options that the run itself had. */
  constructor(parts: Part[], asked: Partial<ReportOptions>) {
    const { run, opening, closing } = parts[0] as Part;
    const settings = findSettings(parts[0] as Part);
    const total = (name: "planned" | "concurrency") => parts.reduce((sum, part) => sum + part.run[name], 0);
    const alignment = alignParts(parts);
    const { shard, serverClockAheadMs, ...shared } = run;
    this.parts = parts;
    this.identity = shard
      ? { ...shared, originMs: alignment.originMs, planned: total("planned"), concurrency: total("concurrency") }
      : run;
    this.#alignment = alignment;
    this.#shiftsMs = new Map(parts.map((part, at) => [part.run.id, alignment.shiftsMs[at] as number]));

    const interrupted = parts.some((part) => !part.closing || part.closing.options.interrupted);
    this.about = {
      model: opening?.model ?? "",
      dataset: opening?.dataset ?? "",
      concurrency: this.identity.concurrency,
      setup: describeSetup(parts, this.identity),
      settings: { ...settings, ...(settings && { label: labelOf(settings) }), ...(shard && { shard: null }) },
      skippedRecords: opening?.skippedRecords,
      options: {
        maxErrorRate: 0,
        ...opening?.options,
        ...closing?.options,
        ...asked,
        scores: mergeScores(parts.map((part) => part.closing?.options.scores)),
        interrupted,
        caveats: this.#caveats(),
      },
    };
    this.#builder = new ReportBuilder(this.about.options);
  }

  get setup(): RunSetup {
    return { ...this.parts[0]?.closing?.context, run: this.identity, settings: this.about.settings };
  }

  /** Gives the record as the whole run has it. */
  add(saved: RequestRecord): RequestRecord {
    const shiftMs = this.#shiftsMs.get(saved.run.id) as number;
    const record = shiftRecord(saved, this.identity, shiftMs);
    this.#builder.add(record);
    this.#definitions.add(record);
    return record;
  }

  result(): RunResult {
    const { about, identity, parts } = this;
    const { closing, run } = parts[0] as Part;
    const shards = run.shard && parts.map((part) => ({ ...part.run, records: part.records }));
    // What one shard's process counted for itself is not the run's.
    const own = parts.length === 1 ? closing : undefined;
    return {
      ...about,
      report: this.#builder.report(about.options),
      target: own?.target ?? [],
      context: {
        ...own?.context,
        run: identity,
        settings: about.settings,
        environment: closing?.context.environment ?? {},
        shards,
        definitions: this.#definitions.metrics(),
      },
    };
  }

  #caveats(): Caveat[] {
    const losses = this.parts.flatMap((part) => describeLoss(part) ?? []);
    const messages: [Caveat["code"], string | undefined][] = [
      ["cut-off", losses.length > 0 ? [...losses, "The metrics leave out what was not saved."].join("\n") : undefined],
      ["missing-shard", missingShards(this.parts)],
      ["clock-skew", this.#alignment.doubt],
    ];
    return messages.flatMap(([code, message]) => (message === undefined ? [] : { code, message }));
  }
}
