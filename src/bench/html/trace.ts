import type { RequestRecord } from "../record.ts";
import { addGaps } from "../report/definitions.ts";
import { Samples } from "../report/samples.ts";
import { Course } from "./course.ts";
import { RequestLog } from "./request-log.ts";

/** What a page needs of one run's records, taken one at a time and in any order. */
export class Trace {
  readonly course = new Course();
  readonly requests = new RequestLog();
  readonly latencies = { ttft: new Samples(), tpot: new Samples(), itl: new Samples(), e2e: new Samples() };
  originMs = 0;

  add(record: RequestRecord): void {
    this.originMs = record.run.originMs;
    this.course.add(record);
    this.requests.add(record);
    const { outcome, dueMs, chunksMs, outputTokens, run } = record;
    if (outcome !== "completed" || chunksMs.length === 0) return;
    const { ttft, tpot, itl, e2e } = this.latencies;
    const [first, last] = [chunksMs[0] as number, chunksMs.at(-1) as number];
    e2e.add(last - dueMs);
    if (run.streamed === false) return;
    ttft.add(first - dueMs);
    if (outputTokens > 1) tpot.add((last - first) / (outputTokens - 1));
    addGaps(itl, chunksMs);
  }
}
