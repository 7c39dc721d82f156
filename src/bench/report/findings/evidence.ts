import type { MachineUse } from "../../machine-use.ts";
import type { FileLimit } from "../../open-files.ts";
import type { RequestRecord, RunIdentity } from "../../record.ts";
import type { ServerMetrics } from "../../server-metrics.ts";
import type { Figures } from "../figures.ts";
import type { Flow } from "../flow.ts";

/** What a target counted for itself over the timed run. */
export interface TargetCounters {
  preemptions: number;
  recomputedTokens: number;
}

/** What is known of a run beyond its records. */
export interface Circumstances {
  /** The in-process engine's own counts. */
  counters?: TargetCounters | undefined;
  /** Advice is worded for this server. */
  server?: { protocol: string; software?: string | undefined } | undefined;
  serverMetrics?: ServerMetrics | undefined;
  /** Given only where the server ran on the client's machine. */
  sharedMachine?: MachineUse | undefined;
  /** Given only where the open-file limit kept the run from starting. */
  fileLimit?: FileLimit | undefined;
}

export interface Evidence extends Circumstances {
  run: RunIdentity | undefined;
  figures: Figures;
}

/** Keeps what some findings need of the records. */
export interface Witness {
  add(record: RequestRecord, flow: Flow): void;
}

export function ranInProcess({ counters, figures }: Evidence): boolean {
  return counters !== undefined || figures.tokenSources.output.engine !== undefined;
}
