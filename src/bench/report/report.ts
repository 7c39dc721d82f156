import type { RequestRecord, RunIdentity } from "../record.ts";
import type { ServerMetrics } from "../server-metrics.ts";
import { type FigureOptions, type Figures, FigureTally } from "./figures.ts";
import type { Circumstances } from "./findings/evidence.ts";
import { type Caveat, doubtsFigures, type Finding, FindingTally } from "./findings/findings.ts";
import { Timeline } from "./timeline.ts";

export type Verdict = "valid" | "suspect" | "invalid";

export interface Report extends Figures {
  schema: 1;
  verdict: Verdict;
  findings: Finding[];
  /** The run stopped before every planned request had ended. */
  interrupted: boolean;
  serverMetrics: ServerMetrics | null;
}

export interface JudgingOptions extends Circumstances {
  /** The share of requests that may fail in a run that is not `invalid`. */
  maxErrorRate: number;
  /** Where the caller knows. Otherwise the records tell, by falling short of their plan. */
  interrupted?: boolean;
  caveats?: Caveat[] | undefined;
}

export type ReportOptions = FigureOptions & JudgingOptions;

/** Takes one run's records one at a time, in any order, in bounded memory. */
export class Tally {
  readonly #timeline = new Timeline();
  readonly #findings = new FindingTally(this.#timeline);
  readonly #figures: FigureTally;
  #run: RunIdentity | undefined;

  constructor(options: FigureOptions = {}) {
    this.#figures = new FigureTally(this.#timeline, options);
  }

  get run(): RunIdentity | undefined {
    return this.#run;
  }

  add(record: RequestRecord): void {
    this.#run ??= record.run;
    this.#timeline.extendTo(Math.max(record.endMs, record.chunksMs.at(-1) ?? 0));
    this.#figures.add(record);
    this.#findings.add(record);
  }

  report(options: JudgingOptions): Report {
    const run = this.#run;
    const figures = this.#figures.figures();
    const findings = [...(options.caveats ?? []), ...this.#findings.findings({ ...options, run, figures })];
    const { completed, failed, interrupted: cutShort } = figures.requests;
    const ended = completed + failed;
    const interrupted = options.interrupted ?? (run === undefined || cutShort > 0 || ended < run.planned);

    let verdict: Verdict = "valid";
    if (completed === 0 || failed / ended > options.maxErrorRate) verdict = "invalid";
    else if (interrupted || findings.some(doubtsFigures)) verdict = "suspect";
    return { schema: 1, verdict, findings, interrupted, ...figures, serverMetrics: options.serverMetrics ?? null };
  }
}

export function reportOf(records: Iterable<RequestRecord>, options: ReportOptions): Report {
  const tally = new Tally(options);
  for (const record of records) tally.add(record);
  return tally.report(options);
}

export function worstVerdict(reports: Report[]): Verdict {
  return (["invalid", "suspect"] as const).find((each) => reports.some(({ verdict }) => verdict === each)) ?? "valid";
}
