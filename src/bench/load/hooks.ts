import type { RequestRecord } from "../record.ts";

export interface RunHooks {
  /** Stops sending, and interrupts the requests in flight. */
  signal: AbortSignal;
  /** The first requests are made ready, and the clock started, once this has settled. */
  onWarmedUp?(failures: number): void | Promise<void>;
  /** Hears of each request as it ends. Nothing else keeps the records. */
  onRecord(record: RequestRecord): void;
}
