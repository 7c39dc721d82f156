// Weka's agent traces, as kv-cache-tester publishes them and AIPerf reads them. A record is one session.
import { InputError } from "../../errors.ts";
import { type Fields, isObject } from "../../json.ts";
import { printable } from "../words.ts";
import { lengthIn, numberIn } from "./fields.ts";

/** One request, with its whole prompt. */
export interface AgentRequest {
  inputTokens: number;
  outputTokens: number;
  blockIds: unknown[];
  /** The subagent that sent it, from 1. */
  agent: number | undefined;
  /** The earlier requests of the session that it waits for. */
  after: number[];
  /** From the end of the last of those, or else from the session's start. */
  delayMs: number;
  /** As recorded, on the session's clock. */
  startS: number;
}

export interface AgentSession {
  blockTokens: number;
  /** Its block ids mean the same in other sessions. */
  isGlobal: boolean;
  requests: AgentRequest[];
}

/** A request or a whole subagent, as something that later requests may wait for. */
interface Work {
  endS: number;
  /** The requests that end it. */
  requests: number[];
  /** The work that it waited for itself. */
  awaited: Work[];
  /** Absent for a subagent. */
  blockIds?: unknown[];
}

const MAX_DEPTH = 16;
/** Absorbs the rounding of sums such as 0.6 + 0.3. */
const EPSILON_S = 1e-6;

const extendsPrompt = (ids: unknown[], earlier: unknown[]) => earlier.every((id, at) => id === ids[at]);
const requestsOf = (works: Work[]) => [...new Set(works.flatMap(({ requests }) => requests))];

/** Turns a session's recorded times into dependencies: a request waits for what had ended before it began. */
class SessionReader {
  readonly requests: AgentRequest[] = [];
  readonly #where: string;
  /** When each request ended. Undefined where the trace has no `api_time`. */
  readonly #endsS: (number | undefined)[] = [];
  #agents = 0;

  constructor(where: string) {
    this.#where = where;
  }

  fault(problem: string): InputError {
    return new InputError(`${this.#where} ${problem}. Fix it, or remove the session.`);
  }

  /** Reads one agent's entries, and returns the work that ends the agent. */
  readAgent(owner: Fields, agent: number | undefined, spawnedBy: Work[], depth: number): Work[] {
    if (!Array.isArray(owner.requests)) throw this.fault('has no "requests" list');
    if (depth > MAX_DEPTH) throw this.fault(`nests subagents more than ${MAX_DEPTH} deep`);
    const entries: Fields[] = owner.requests.map((entry) => (isObject(entry) ? entry : {}));
    // A subagent's times count from the session's start in some traces, and from its own in others.
    const spawnS = depth > 0 ? numberIn(owner.t) : 0;
    const zeroS = numberIn(entries[0]?.t) + EPSILON_S < spawnS ? spawnS : 0;
    let awaited = spawnedBy;
    let running: Work[] = [];
    for (const entry of entries) {
      const startS = zeroS + numberIn(entry.t);
      if (!Number.isFinite(startS)) throw this.fault(`has no time "t" in request ${this.requests.length + 1}`);
      const isSubagent = entry.type === "subagent";
      const ids = Array.isArray(entry.hash_ids) ? entry.hash_ids : [];
      // Times are often rounded to seconds. Whatever they say, a prompt that extends another holds its answer, and a
      // subagent is started by an answer.
      const hasEnded = ({ endS, blockIds }: Work) =>
        endS <= startS + EPSILON_S || (blockIds !== undefined && (isSubagent || extendsPrompt(ids, blockIds)));
      const ended = running.filter(hasEnded);
      running = running.filter((work) => !hasEnded(work));
      const implied = new Set(ended.flatMap((work) => work.awaited));
      if (ended.length > 0) awaited = [...awaited.filter((work) => !implied.has(work)), ...ended];
      const work = isSubagent
        ? this.#readSubagent({ ...entry, t: startS }, startS, awaited, depth)
        : this.#readRequest(entry, startS, awaited, { agent, blockIds: ids });
      running.push(work);
    }
    return running;
  }

  #readSubagent(entry: Fields, startS: number, awaited: Work[], depth: number): Work {
    const last = this.readAgent(entry, ++this.#agents, awaited, depth + 1);
    const durationS = numberIn(entry.duration_ms) / 1000;
    const endS = durationS >= 0 ? startS + durationS : last.reduce((most, work) => Math.max(most, work.endS), startS);
    return { endS, requests: requestsOf(last.length > 0 ? last : awaited), awaited };
  }

  #readRequest(entry: Fields, startS: number, awaited: Work[], own: Pick<AgentRequest, "agent" | "blockIds">): Work {
    const [inputTokens, outputTokens] = [lengthIn(entry.in), lengthIn(entry.out)];
    if (!inputTokens || outputTokens === undefined)
      throw this.fault(`needs whole numbers of tokens as "in" and "out" in request ${this.requests.length + 1}`);
    const after = requestsOf(awaited);
    const apiS = numberIn(entry.api_time);
    const delayMs = 1000 * this.#delayS(startS, after, numberIn(entry.think_time));
    // A request that was recorded with no output still had its prompt read.
    this.requests.push({ ...own, inputTokens, outputTokens: Math.max(1, outputTokens), after, delayMs, startS });
    this.#endsS.push(apiS >= 0 ? startS + apiS : undefined);
    const endS = this.#endsS.at(-1) ?? startS;
    return { endS, requests: [this.requests.length - 1], awaited, blockIds: own.blockIds };
  }

  /** The idle time before a request. `think_time` gives it where the ends of the requests before are unknown. */
  #delayS(startS: number, after: number[], thinkS: number): number {
    if (thinkS >= 0 && after.some((earlier) => this.#endsS[earlier] === undefined)) return thinkS;
    const endOf = (earlier: number) => this.#endsS[earlier] ?? (this.requests[earlier] as AgentRequest).startS;
    const freeS = after.reduce((most, earlier) => Math.max(most, endOf(earlier)), this.requests[0]?.startS ?? startS);
    return Math.max(0, startS - freeS);
  }
}

export function isWekaSession(record: unknown): boolean {
  return isObject(record) && "block_size" in record && "requests" in record;
}

export function readWekaSession(path: string, record: unknown): AgentSession {
  const session = isObject(record) ? record : {};
  const name =
    session.id === undefined || typeof session.id === "object"
      ? "a session with no id"
      : `session "${printable(String(session.id), 60)}"`;
  const reader = new SessionReader(`${path}: ${name}`);
  const blockTokens = lengthIn(session.block_size);
  if (!blockTokens) throw reader.fault('needs a whole number of tokens as "block_size"');
  const scope = session.hash_id_scope ?? "local";
  if (scope !== "local" && scope !== "global") throw reader.fault('needs "local" or "global" as "hash_id_scope"');
  reader.readAgent(session, undefined, [], 0);
  return { blockTokens, isGlobal: scope === "global", requests: reader.requests };
}
