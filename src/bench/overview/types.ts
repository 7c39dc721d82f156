// Runs side by side, as `--json` saves them. The terminal, the Markdown and the page are all made from this.
import type { Comparison } from "../compare/types.ts";
import type { LoadPattern } from "../record.ts";
import type { ServerIdentity } from "../report/labels.ts";
import type { Latency } from "../report/latencies.ts";
import type { Report, Verdict } from "../report/report.ts";
import type { JsonResult } from "../saved/run-result.ts";
import type { SloTarget } from "../sweep/types.ts";

/** One run, with what the caller knows of it beyond its result. */
export interface OverviewRun {
  result: JsonResult;
  /** Runs with one name are one server, unless it was plainly replaced. By default its settings tell it apart. */
  server?: string | undefined;
  /** Of the command that started the server. */
  commandHash?: string | undefined;
  /** Runs with one name and the same requests share a chart. By default workloads are told apart by their settings. */
  workload?: string | undefined;
  /** By default a load is named like "concurrency 8". */
  load?: string | undefined;
  pricePerHour?: number | undefined;
  gpus?: number | undefined;
  /** Why its load can't be sustained whatever its latencies were, such as a queue that builds. */
  misses?: string[] | undefined;
  /** The SLO under which its sweep settled on a lower load, although this run met it. */
  aboveCapacityUnder?: SloTarget | undefined;
}

/** A run that was planned and has no result. */
export interface FailedRun {
  server: string;
  workload: string;
  load: string;
  reason: string;
}

export interface OverviewOptions {
  title?: string | undefined;
  /** By default the SLO that the runs had, at p99, if they agree. */
  objective?: SloTarget | undefined;
  failures?: FailedRun[] | undefined;
  comparisons?: Overview["comparisons"] | undefined;
}

export interface Server extends Omit<ServerIdentity, "label"> {
  /** Its label, and whatever else it takes to tell it from the others. */
  name: string;
  pricePerHour: number | undefined;
  gpus: number | undefined;
}

/** One server at one load. Where the run was repeated, each metric is the mean of the runs' own. */
export interface Setting {
  server: string;
  /** Such as "concurrency 8". */
  load: string;
  pattern: LoadPattern["kind"];
  /** The concurrency, or the rate. */
  level: number;
  /** Indices into the overview's `runs`. */
  runs: number[];
  /** The worst of its runs'. */
  verdict: Verdict;
  /** The codes of its findings. */
  findings: string[];
  completed: number;
  rps: number | null;
  outputTokensPerS: number | null;
  /** The share of tokens that are the reference's first choice, under `--verify`. */
  agreement: number | null;
  tokensPerSPerUser: number | null;
  tokensPerSPerGpu: number | null;
  /** This and the energy are for output tokens, or for input tokens where the workload has no output. */
  costPerMillionTokens: number | null;
  joulesPerToken: number | null;
  latenciesMs: Record<Latency, Record<SloTarget["percentile"], number> | null>;
  /** Why it can't be the answer: every run must complete and meet the SLO. Empty if it can. */
  misses: string[];
  /** No other valid setting has both more throughput and less of the workload's `latency`. */
  isOnParetoFront: boolean;
}

/** How the best setting's throughput compares with the runner-up's. */
export interface Lead {
  /** A share of the runner-up's: 0.1 is a tenth more. */
  share: number;
  /** At 95%, from repeats. Null unless both were repeated. */
  interval: [low: number, high: number] | null;
  /** `same-rate`: both kept up with one offered rate, which says nothing of which could take more. */
  kind: "clear" | "within-noise" | "noise-unknown" | "same-rate";
}

export interface Workload {
  name: string;
  /** What settings are ranked by. It is `rps` where some run has no output tokens to count. */
  throughput: "outputTokensPerS" | "rps";
  /** The latency of the Pareto front: the SLO's tightest, or else end-to-end. */
  latency: Latency;
  /** By server, then by rising load. */
  settings: Setting[];
  /** Each server's best setting, the best first. These and the next two are indices into `settings`. */
  ranking: number[];
  best: number | null;
  runnerUp: number | null;
  lead: Lead | null;
  /** Which settings are best, in a sentence. */
  answer: string;
  /** How far ahead they are, and what could make that wrong, a sentence or two each. */
  notes: string[];
}

export interface Overview {
  schema: 1;
  kind: "side-by-side";
  title: string;
  /** The worst of the runs'. It is `invalid` if a run failed to give a result. */
  verdict: Verdict;
  objective: SloTarget | null;
  servers: Server[];
  workloads: Workload[];
  failures: FailedRun[];
  comparisons: Pick<Comparison, "baseline" | "candidate" | "decision" | "summary">[];
  /** From `report`: the repeats of each run that it had records for, as indices into `runs`, and their pooled result. */
  groups?: { name: string; runs: number[]; result: Report }[];
  /** `given` is what the caller knew of the run, so that `report` can set the same runs side by side again. */
  runs: (JsonResult & { given?: Omit<OverviewRun, "result"> })[];
}
