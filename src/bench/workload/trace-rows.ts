// Reads a trace's requests and sessions into a compact form, in the file's order.
import { readArrivals, type TraceFile } from "../datasets/file.ts";
import { countSkip, type SkipCounts } from "../datasets/skips.ts";
import type { Arrival } from "../datasets/trace.ts";
import type { AgentSession } from "../datasets/weka.ts";
import { toMicrosecond } from "../record.ts";
import { BlockTree } from "./block-tree.ts";
import { resolveLengthLimits, tooLong } from "./length-filter.ts";
import type { SpecOptions } from "./spec.ts";
import type { LaterRequest, TraceSession } from "./trace-source.ts";
import type { LengthLimits } from "./types.ts";

export interface LoadedSession extends TraceSession {
  /** The order in which the later requests were recorded to start, where it is not the list's. */
  startsS?: number[];
  /** The tokens of the chat so far, which a turn that adds to it sends again. */
  historyTokens: number;
  /** It takes no more requests, since one was `too-long` or past `--turns`. */
  cut?: "too-long" | "turns";
}

type Lengths = Pick<Arrival, "inputTokens" | "outputTokens" | "blockIds">;

/** A row is a request that is alone, or the first of a session. */
export class TraceRows {
  readonly timesMs: number[] = [];
  readonly inputTokens: number[] = [];
  readonly outputTokens: number[] = [];
  readonly lastBlocks: number[] = [];
  /** By row. */
  readonly sessions = new Map<number, LoadedSession>();
  readonly tree = new BlockTree();
  readonly skipped: SkipCounts;
  /** No row was left unread. */
  isWhole = true;
  readonly #file: TraceFile;
  readonly #options: SpecOptions;
  readonly #limits: LengthLimits;
  readonly #blockTokens: number;
  /** Each session's row. -1 if its first turn was skipped. */
  readonly #sessionRows = new Map<string, number>();

  constructor(file: TraceFile, options: SpecOptions) {
    this.#file = file;
    this.#options = options;
    this.#limits = resolveLengthLimits(file, options);
    this.#blockTokens = file.summary.blocks().tokens;
    this.skipped = { ...file.skipped };
  }

  /** A trace in order is read only as far as the run will go. */
  async read(wanted: number): Promise<void> {
    const { speed = 1, durationS = Infinity, onProgress } = this.#options;
    const { summary, records } = this.#file;
    const progress = { label: "Reading the trace", total: Math.min(wanted, records), unit: "steps" } as const;
    const done = () => Math.min(this.timesMs.length, progress.total);
    for await (const arrival of readArrivals(this.#file)) {
      const row = arrival.session === undefined ? undefined : this.#sessionRows.get(arrival.session);
      if (row !== undefined) {
        if (row < 0) countSkip(this.skipped, "session-skipped");
        else this.#addTurn(row, arrival);
        continue;
      }
      const isLate = ((arrival.timeMs ?? 0) - (this.timesMs[0] ?? Infinity)) / speed > 1000 * durationS;
      if (summary.isOrdered && (this.timesMs.length === wanted || isLate)) this.isWhole = false;
      if (this.isWhole) this.#addRow(arrival);
      else if (!summary.hasSessionRows) break;
      onProgress?.({ ...progress, done: done(), finished: false });
    }
    onProgress?.({ ...progress, done: done(), finished: true });
  }

  #addBlocks({ inputTokens, blockIds }: Lengths, blockTokens: number, scope: string): number {
    return this.tree.add(blockIds.slice(0, Math.ceil(inputTokens / blockTokens)), scope);
  }

  #addRow(arrival: Arrival): void {
    const { timeMs, inputTokens, session, agentSession } = arrival;
    const outputTokens = this.#options.maxTokens ?? arrival.outputTokens;
    const lacksTime = timeMs === undefined && this.#file.summary.starts.count > 0;
    const fault = lacksTime ? "no-time" : tooLong(this.#limits, inputTokens, outputTokens);
    const row = this.timesMs.length;
    if (session !== undefined && this.#file.summary.hasSessionRows) this.#sessionRows.set(session, fault ? -1 : row);
    if (fault) {
      countSkip(this.skipped, fault);
      return;
    }
    const blockTokens = agentSession?.blockTokens ?? this.#blockTokens;
    const scope = agentSession && !agentSession.isGlobal ? `row ${row}` : `size ${blockTokens}`;
    this.timesMs.push(timeMs ?? 0);
    this.inputTokens.push(inputTokens);
    this.outputTokens.push(outputTokens);
    this.lastBlocks.push(this.#addBlocks(arrival, blockTokens, scope));
    if (agentSession) this.#addAgentSession(row, agentSession, scope);
  }

  #addAgentSession(row: number, { blockTokens, requests }: AgentSession, scope: string): void {
    const startsS = requests.slice(1).map(({ startS }) => startS);
    const session = { blockTokens, agent: requests[0]?.agent, later: [], historyTokens: 0, startsS };
    this.sessions.set(row, session);
    let turn = session.agent === undefined ? 0 : -1;
    for (const request of requests.slice(1)) {
      const { agent, after, delayMs } = request;
      if (agent === undefined) turn++;
      this.#addLater(session, turn, request, { agent, after, delayMs }, scope);
    }
  }

  #addTurn(row: number, arrival: Arrival): void {
    const isWhole = this.#file.summary.laterRowsAreWhole;
    const historyTokens = (this.inputTokens[row] as number) + (this.outputTokens[row] as number);
    const session = this.sessions.get(row) ?? { blockTokens: this.#blockTokens, later: [], historyTokens };
    this.sessions.set(row, session);
    const { timeMs, delayMs = 0 } = arrival;
    const turn = session.later.length + 1;
    // As in AIPerf, a turn's own time comes before its delay.
    const timing =
      timeMs === undefined ? { delayMs } : { delayMs: 0, offsetMs: timeMs - (this.timesMs[row] as number) };
    const link = { ...timing, after: isWhole ? [turn - 1] : undefined };
    this.#addLater(session, turn, arrival, link, `size ${this.#blockTokens}`);
  }

  /** A session ends before its first request that does not fit. */
  #addLater(
    session: LoadedSession,
    turn: number,
    request: Lengths,
    { agent, after, delayMs, offsetMs }: Pick<LaterRequest, "agent" | "after" | "delayMs" | "offsetMs">,
    scope: string,
  ): void {
    const { speed = 1, turns = Infinity, maxTokens: outputTokens = request.outputTokens } = this.#options;
    const { inputTokens } = request;
    const promptTokens = inputTokens + (after ? 0 : session.historyTokens);
    if (turn >= turns) session.cut ??= "turns";
    if (tooLong(this.#limits, promptTokens, outputTokens)) session.cut ??= "too-long";
    if (session.cut) return;
    session.historyTokens = promptTokens + outputTokens;
    session.later.push({
      inputTokens,
      outputTokens,
      // Behind a history with live answers in it, blocks can't be shared.
      lastBlock: after ? this.#addBlocks(request, session.blockTokens, scope) : 0,
      cacheableTokens: 0,
      agent,
      after,
      delayMs: toMicrosecond(delayMs / speed),
      offsetMs: offsetMs && toMicrosecond(offsetMs / speed),
    });
  }
}
