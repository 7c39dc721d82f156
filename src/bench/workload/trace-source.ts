import { deriveSeed, uniformAt } from "../../random.ts";
import { blocksUpTo } from "./block-tree.ts";
import { type SharedList, valueAt } from "./shared-list.ts";
import { concatIds, generatePrompt, generateTokens, type PromptConfig } from "./synthetic-prompt.ts";
import { type TurnSpec, toRunIndex } from "./types.ts";

export interface TraceRequest {
  inputTokens: number;
  outputTokens: number;
  /** The prompt's last block in the tree, or 0. */
  lastBlock: number;
  cacheableTokens: number;
}

/** A request that follows another in its session. Times have the speed applied. */
export interface LaterRequest extends TraceRequest {
  delayMs: number;
  /** From the session's start, where the row has a time of its own. */
  offsetMs?: number | undefined;
  agent?: number | undefined;
  /** The session's requests that it waits for, the first being 0. Absent if it is added to the history of a chat. */
  after?: number[] | undefined;
}

export interface TraceSession {
  blockTokens: number;
  /** The subagent that sends the first request, if the main agent does not. */
  agent?: number | undefined;
  later: LaterRequest[];
}

export interface TraceSource {
  kind: "trace";
  /** `TRACE_COLUMNS` numbers for each request that starts a session or is alone: its arrival, and a `TraceRequest`. */
  rows: Float64Array;
  /** One for each row, if the trace has sessions. */
  sessions: SharedList<TraceSession> | undefined;
  /** The parent of each block of the `BlockTree`. */
  parents: Int32Array;
  blockTokens: number;
  /** From the start of one pass through the trace to that of the next. Undefined if it has no times. */
  lapMs: number | undefined;
  promptConfig: PromptConfig;
  key: number;
}

export const TRACE_COLUMNS = 5;

/** Writing 100,000 tokens one by one would stall a sending thread, so most of each block is cut from this much filler. */
const FILLER_TOKENS = 2 ** 13;
/** A block starts with its number, which has this many bits. */
const NUMBER_BITS = 32;

type Content = string | Int32Array;

/** Gives `length` tokens of filler, from the `start`-th. */
type Filler = (start: number, length: number) => Content;

const fillers = new WeakMap<TraceSource, Filler>();

function buildFiller({ promptConfig, key }: TraceSource): Filler {
  const filler = generateTokens(promptConfig.pool, [{ key: deriveSeed(key, 1), number: 0, length: 2 * FILLER_TOKENS }]);
  if (typeof filler !== "string") return (start, length) => filler.subarray(start, start + length);
  const starts = [0];
  for (const word of filler.split(" ")) starts.push((starts.at(-1) as number) + word.length + 1);
  return (start, length) => filler.slice(starts[start], (starts[start + length] as number) - 1);
}

function joinContents(pieces: Content[]): Content {
  if (typeof pieces[0] === "string") return pieces.filter((piece) => piece !== "").join(" ");
  return concatIds(...(pieces as Int32Array[]));
}

/** The pieces of a block. A partial block starts as the whole one does. */
function writeBlock(source: TraceSource, number: number, length: number): Content[] {
  const { promptConfig, key } = source;
  const filler = fillers.get(source) ?? buildFiller(source);
  fillers.set(source, filler);
  const head = Math.min(length, Math.ceil(NUMBER_BITS / Math.log2(promptConfig.pool.length)));
  const pieces = [generateTokens(promptConfig.pool, [{ key, number, length: head }])];
  const start = Math.floor(uniformAt(key, number) * FILLER_TOKENS);
  for (let rest = length - head; rest > 0; rest -= FILLER_TOKENS)
    pieces.push(filler(start, Math.min(rest, FILLER_TOKENS)));
  return pieces;
}

/** One session, or lone request, in one pass through the trace. */
class Replay {
  readonly session: TraceSession;
  readonly first: TraceRequest;
  readonly #source: TraceSource;
  readonly #arrivalMs: number | undefined;
  /** Each pass numbers its segments anew: first the blocks, then what no other request shares. */
  readonly #firstNumber: number;
  readonly #ownNumber: number;

  constructor(source: TraceSource, index: number) {
    const { rows, sessions, parents, blockTokens, lapMs } = source;
    const size = rows.length / TRACE_COLUMNS;
    const [lap, row] = [Math.floor(index / size), index % size];
    const [atMs = 0, inputTokens = 0, outputTokens = 0, lastBlock = 0, cacheableTokens = 0] = rows.subarray(
      TRACE_COLUMNS * row,
    );
    this.session = sessions ? valueAt(sessions, row) : { blockTokens, later: [] };
    this.first = { inputTokens, outputTokens, lastBlock, cacheableTokens };
    this.#source = source;
    this.#arrivalMs = lapMs === undefined ? undefined : atMs + lap * lapMs;
    this.#firstNumber = lap * (parents.length + size);
    this.#ownNumber = this.#firstNumber + parents.length + row;
  }

  /** The session's `step`-th request, from 0. */
  specAt(step: number): TurnSpec {
    const later = this.session.later[step - 1];
    const { inputTokens, outputTokens, cacheableTokens } = later ?? this.first;
    const spec = { content: this.#write(later ?? this.first, step), inputTokens, outputTokens };
    if (!later) return { ...spec, cacheableTokens, agent: this.session.agent, arrivalMs: this.#arrivalMs };
    if (later.after) return { ...spec, cacheableTokens, agent: later.agent };
    const arrivalMs = later.offsetMs === undefined ? undefined : (this.#arrivalMs ?? 0) + later.offsetMs;
    return { ...spec, delayMs: later.delayMs, arrivalMs };
  }

  #write({ inputTokens, lastBlock, after }: TraceRequest & Pick<LaterRequest, "after">, step: number): Content {
    const { parents, promptConfig, key } = this.#source;
    const own = { key: step === 0 ? key : deriveSeed(key, 1 + step), number: this.#ownNumber, length: inputTokens };
    if (lastBlock === 0) return generatePrompt(promptConfig, [], own, step === 0 || after !== undefined);
    // What the server adds, such as BOS, is part of the first block.
    let added = Math.min(promptConfig.addedTokens, inputTokens - 1, this.session.blockTokens - 1);
    const pieces: Content[] = [];
    for (const block of blocksUpTo(parents, lastBlock)) {
      const length = Math.min(own.length, this.session.blockTokens);
      pieces.push(...writeBlock(this.#source, this.#firstNumber + block, length - added));
      own.length -= length;
      added = 0;
    }
    return joinContents([...pieces, generatePrompt(promptConfig, [], own, false)]);
  }
}

/** Undefined after the last turn. An agent session has only its first request here, and the rest in `traceSteps`. */
export function traceTurn(source: TraceSource, index: number, turn: number): TurnSpec | undefined {
  const replay = new Replay(source, toRunIndex(index));
  if (turn > 0) {
    const later = replay.session.later[turn - 1];
    return later && !later.after ? replay.specAt(turn) : undefined;
  }
  if (index >= 0) return replay.specAt(0);
  const { inputTokens, outputTokens } = replay.first;
  const content = generatePrompt(source.promptConfig, [], { key: source.key, number: index, length: inputTokens });
  return { content, inputTokens, outputTokens };
}

/** The requests of a session whose prompts are whole. `turn` counts within each agent. Undefined for any other. */
export function traceSteps(source: TraceSource, index: number) {
  if (!source.sessions) return undefined;
  const replay = new Replay(source, index);
  const { later, agent } = replay.session;
  if (!later[0]?.after) return undefined;
  const turns = new Map<number | undefined, number>();
  const links: Pick<LaterRequest, "agent" | "after" | "delayMs" | "offsetMs">[] = [{ agent, delayMs: 0 }, ...later];
  return links.map(({ agent, after = [], delayMs, offsetMs }, step) => {
    const turn = turns.get(agent) ?? 0;
    turns.set(agent, turn + 1);
    return { after, delayMs, offsetMs, turn, spec: () => replay.specAt(step) };
  });
}
