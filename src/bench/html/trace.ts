import type { RequestRecord } from "../record.ts";
import { LatencySamples } from "../report/latencies.ts";
import { RequestLog } from "./request-log.ts";
import { TimeSeries } from "./time-series.ts";

/** What a page needs of one run's records, taken one at a time and in any order. */
export class Trace {
  readonly timeSeries = new TimeSeries();
  readonly requests = new RequestLog();
  readonly latencies = new LatencySamples();
  originMs = 0;

  add(record: RequestRecord): void {
    this.originMs = record.run.originMs;
    this.timeSeries.add(record);
    this.requests.add(record);
    if (record.outcome === "completed") this.latencies.add(record);
  }
}
