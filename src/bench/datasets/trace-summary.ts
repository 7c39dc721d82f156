import { counted, grouped, type Row } from "../words.ts";
import type { BareTimes } from "./times.ts";
import type { Arrival } from "./trace.ts";

/** Mooncake's own comes first, and wins a tie. Traces made in its image use the others. */
const BLOCK_SIZES = [512, 16, 32, 64, 128, 256, 1024];

type Lengths = Pick<Arrival, "inputTokens" | "outputTokens" | "blockIds">;

/** What load a trace puts on a server. */
export class TraceSummary {
  /** No request or session starts earlier than the one before it. */
  isOrdered = true;
  /** When requests and sessions start, in milliseconds. The count is 0 in a trace with no times. */
  readonly starts: BareTimes = { count: 0, first: Infinity, last: -Infinity, hasFractions: false };
  /** Requests that follow another in their session. */
  laterRequests = 0;
  readonly #lengths = { inputTokens: { sum: 0, max: 0 }, outputTokens: { sum: 0, max: 0 } };
  /** The first block of each session of rows. */
  readonly #openings = new Map<string, unknown>();
  /** How many rows' ids fit each of `BLOCK_SIZES`. */
  readonly #fits = BLOCK_SIZES.map(() => 0);
  readonly #counts = { requests: 0, subagents: 0, withBlocks: 0, rowsWithBlocks: 0, reopening: 0 };

  add(arrival: Arrival): void {
    const { timeMs, inputTokens, blockIds, session, agentSession } = arrival;
    if (agentSession) {
      for (const request of agentSession.requests) this.#addLengths(request);
      this.laterRequests += agentSession.requests.length - 1;
      this.#counts.subagents += new Set(agentSession.requests.flatMap(({ agent }) => agent ?? [])).size;
      return;
    }
    this.#addLengths(arrival);
    if (blockIds.length > 0) {
      this.#counts.rowsWithBlocks++;
      // The last block may be partial, and may then have no id.
      for (const [at, size] of BLOCK_SIZES.entries())
        if (Math.abs(inputTokens / size - blockIds.length) < 1) (this.#fits[at] as number)++;
    }
    if (session !== undefined && this.#openings.has(session)) {
      this.laterRequests++;
      if (blockIds.length > 0 && blockIds[0] === this.#openings.get(session)) this.#counts.reopening++;
      return;
    }
    if (session !== undefined) this.#openings.set(session, blockIds[0]);
    if (timeMs === undefined) return;
    const { starts } = this;
    this.isOrdered &&= timeMs >= starts.last;
    starts.count++;
    starts.first = Math.min(starts.first, timeMs);
    starts.last = Math.max(starts.last, timeMs);
    starts.hasFractions ||= !Number.isInteger(timeMs);
  }

  #addLengths(request: Lengths): void {
    this.#counts.requests++;
    if (request.blockIds.length > 0) this.#counts.withBlocks++;
    for (const name of ["inputTokens", "outputTokens"] as const) {
      this.#lengths[name].sum += request[name];
      this.#lengths[name].max = Math.max(this.#lengths[name].max, request[name]);
    }
  }

  /** Sessions are made of rows, and may have rows anywhere in the file. */
  get hasSessionRows(): boolean {
    return this.#openings.size > 0 && this.laterRequests > 0;
  }

  /** A later turn's length is usually what it adds. Ids that start as the session's first did give the whole prompt. */
  get laterRowsAreWhole(): boolean {
    return 2 * this.#counts.reopening > this.laterRequests;
  }

  /** The block size that fits the most rows' `hash_ids`, and how many rows it does not fit. */
  blocks(): { tokens: number; misfits: number } {
    const most = Math.max(...this.#fits);
    return { tokens: BLOCK_SIZES[this.#fits.indexOf(most)] as number, misfits: this.#counts.rowsWithBlocks - most };
  }

  #describeArrivals(): string {
    const { count, first, last } = this.starts;
    if (count === 0) return "no times; -c or --rate sets the load";
    const spanS = (last - first) / 1000;
    const rate = Number(((count - 1) / spanS).toPrecision(3));
    const arrivals = spanS > 0 ? `over ${grouped(spanS, 1)} s, ${rate} a second; --speed scales that` : "all at once";
    return arrivals + (this.isOrdered ? "" : " (rows are out of order, and are replayed by their times)");
  }

  rows(): Row[] {
    const { requests, subagents, withBlocks } = this.#counts;
    if (requests === 0) return [];
    const tokens = ({ sum, max }: { sum: number; max: number }) =>
      `${grouped(sum / requests)} tokens on average, ${grouped(max)} at most`;
    const sessions = [
      `${counted(requests, "request")} in ${counted(requests - this.laterRequests, "session")}`,
      subagents > 0 ? `, with ${counted(subagents, "subagent")}` : "",
      this.hasSessionRows && !this.laterRowsAreWhole ? "; each turn's input is added to the history" : "",
    ];
    const sharing = withBlocks > 0 ? " to share prefixes as hash_ids say" : "";
    return [
      ...(this.laterRequests > 0 ? [["Sessions", sessions.join("")] satisfies Row] : []),
      ["Arrivals", this.#describeArrivals()],
      ["Input", `${tokens(this.#lengths.inputTokens)}, made up${sharing}`],
      ["Output", tokens(this.#lengths.outputTokens)],
    ];
  }
}
