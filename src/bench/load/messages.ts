import type { RequestRecord, RunIdentity } from "../record.ts";
import type { Remote, RemoteOptions } from "../targets/remote.ts";
import type { UncheckedOutput } from "../targets/schema-check.ts";
import type { Sampled } from "../targets/target.ts";
import type { WorkloadPlan } from "../workload/plan.ts";
import type { Slice } from "./driver.ts";
import type { LoadPlan } from "./plan.ts";
import type { Recount } from "./recount.ts";

export interface ThreadSetup {
  thread: number;
  threads: number;
  workload: WorkloadPlan;
  plan: LoadPlan;
  remote: Remote;
  options: RemoteOptions;
  hasTokenizer: boolean;
  /** One number, shared: how many requests the threads have taken. */
  next: BigInt64Array;
}

export interface Ended {
  record: RequestRecord;
  recount?: Recount | undefined;
  unchecked?: UncheckedOutput | undefined;
  sampled?: Sampled | undefined;
}

export interface Activity {
  inFlight: number;
  chunks: number;
}

export type FromThread =
  | { kind: "idle" }
  | { kind: "warmed-up"; failures: number }
  | { kind: "ready" }
  | { kind: "update"; ended: Ended[]; activity: Activity }
  | { kind: "done" };

export type ToThread =
  /** With no slice, the run is over. */
  | { kind: "next"; slice: Slice | undefined }
  | { kind: "prepare" }
  | { kind: "start"; run: RunIdentity; sharedZeroMs: number }
  | { kind: "stop" };
