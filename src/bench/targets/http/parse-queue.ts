/** Bytes that were stamped as they came, and wait to be parsed. */
export interface Unparsed {
  parse(): void;
}

/** How long the events in the middle of a stream may wait to be parsed. */
const BATCH_MS = 100;
/** How long one turn of the event loop may parse, and so keep new bytes waiting. */
const SLICE_MS = { least: 0.25, most: 2 };
/**
 * A slice's share of the time that the rest of the turn took. With a fixed slice, a thread with much to read would
 * never catch up.
 */
const SLICE_SHARE = 0.5;
/** Past this, parsing comes before reading, so that memory stays bounded. */
const MAX_BYTES = 32 << 20;

/** Decides when connections are parsed: in batches and short slices, with reading in between. */
export class ParseQueue {
  /** How many bytes wait to be parsed. The connections update it. */
  bytes = 0;
  readonly #urgent = new Set<Unparsed>();
  #due: Unparsed[] = [];
  #batch: Unparsed[] = [];
  #timer: NodeJS.Timeout | undefined;
  /** When the next slice was asked for, if it has been. */
  #askedMs: number | undefined;

  later(connection: Unparsed): void {
    this.#batch.push(connection);
    this.#timer ??= setTimeout(this.#releaseBatch, BATCH_MS).unref();
  }

  /**
   * Parses a connection ahead of the others, because its bytes may end a request whose client is waiting to send the
   * next.
   */
  soon(connection: Unparsed): void {
    this.#urgent.add(connection);
    this.#schedule();
  }

  parseAll(): void {
    for (const connection of this.#batch.splice(0)) connection.parse();
    while (this.#parseNext());
  }

  readonly #releaseBatch = (): void => {
    this.#timer = undefined;
    this.#due = this.#batch.concat(this.#due);
    this.#batch = [];
    this.#schedule();
  };

  #schedule(): void {
    if (this.#askedMs !== undefined) return;
    this.#askedMs = performance.now();
    setImmediate(this.#parseSlice);
  }

  readonly #parseSlice = (): void => {
    const nowMs = performance.now();
    const shareMs = SLICE_SHARE * (nowMs - (this.#askedMs as number));
    const untilMs = nowMs + Math.min(SLICE_MS.most, Math.max(SLICE_MS.least, shareMs));
    this.#askedMs = undefined;
    while (this.#parseNext()) {
      if (performance.now() < untilMs || this.bytes > MAX_BYTES) continue;
      this.#schedule();
      return;
    }
  };

  #parseNext(): boolean {
    const [urgent] = this.#urgent;
    if (urgent) this.#urgent.delete(urgent);
    const next = urgent ?? this.#due.pop();
    next?.parse();
    return next !== undefined;
  }
}
