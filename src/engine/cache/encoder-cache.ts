import { type Linked, LinkedList } from "./linked-list.ts";

/** The encoder's output for one piece of an image. */
interface EncoderEntry extends Linked<EncoderEntry> {
  key: string;
  /** One for each of the piece's tokens. */
  slots: Int32Array;
  /** The last step that reads or writes it. */
  lastStep: number;
}

/**
 * Allocates the encoder cache's slots, and evicts in LRU order. A step encodes before any of its chunks runs, so the
 * entries that it uses are pinned until the next step begins. Nothing is pinned for longer.
 */
export class EncoderCache {
  readonly #capacity: number;
  readonly #byKey = new Map<string, EncoderEntry>();
  /** Least recently used first, so the pinned entries are last. */
  readonly #evictionQueue = new LinkedList<EncoderEntry>();
  readonly #freed: number[] = [];
  /** Slots from here on have never been used, and have no memory behind them yet. */
  #firstUnused = 0;
  #pinnedSlots = 0;
  #step = 0;

  constructor(capacity: number) {
    this.#capacity = capacity;
  }

  get usedSlots(): number {
    return this.#firstUnused - this.#freed.length;
  }

  beginStep(): void {
    this.#step++;
    this.#pinnedSlots = 0;
  }

  has(key: string): boolean {
    return this.#byKey.has(key);
  }

  /** Returns the entry's slots, or undefined on a miss. */
  pin(key: string): Int32Array | undefined {
    const entry = this.#byKey.get(key);
    if (!entry || entry.lastStep === this.#step) return entry?.slots;
    entry.lastStep = this.#step;
    this.#pinnedSlots += entry.slots.length;
    this.#evictionQueue.remove(entry);
    this.#evictionQueue.append(entry);
    return entry.slots;
  }

  /** Adds a pinned entry. Returns undefined if the other pinned entries leave too few slots. */
  allocate(key: string, count: number): Int32Array | undefined {
    if (this.#pinnedSlots + count > this.#capacity) return undefined;
    while (this.usedSlots + count > this.#capacity) this.remove((this.#evictionQueue.first as EncoderEntry).key);
    const slots = Int32Array.from({ length: count }, () => this.#freed.pop() ?? this.#firstUnused++);
    const entry: EncoderEntry = { key, slots, lastStep: this.#step, previous: undefined, next: undefined };
    this.#byKey.set(key, entry);
    this.#evictionQueue.append(entry);
    this.#pinnedSlots += count;
    return slots;
  }

  remove(key: string): void {
    const entry = this.#byKey.get(key);
    if (!entry) return;
    this.#byKey.delete(key);
    this.#evictionQueue.remove(entry);
    if (entry.lastStep === this.#step) this.#pinnedSlots -= entry.slots.length;
    for (const slot of entry.slots) this.#freed.push(slot);
  }

  evictAll(): void {
    for (const key of this.#byKey.keys()) this.remove(key);
  }
}
