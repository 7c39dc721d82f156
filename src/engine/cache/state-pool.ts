import assert from "node:assert";
import type { HitPointKind } from "./hit-points.ts";
import { type Linked, LinkedList } from "./linked-list.ts";
import type { Prefix } from "./prefix-cache.ts";

export interface StatePoolShape {
  /** Only for a model with recurrent layers. A slot holds one state of all of them. */
  stateSlots?: number | undefined;
  /** How many of the slots may hold snapshots for prefix hits. */
  maxSnapshots?: number | undefined;
}

export interface StateSlot extends Linked<StateSlot> {
  readonly index: number;
  refCount: number;
  /** False until the step that first writes it has been scheduled whole. Only later steps may read it. */
  isReadable: boolean;
  /** If set, the slot holds the state after this prefix, and is never written again. */
  snapshot: { prefix: Prefix; kind: HitPointKind; wasHit: boolean } | undefined;
}

/** Once the pool is full, guesses get this share of the snapshots, so that long prompts cannot flush the others. */
const GUESS_SHARE = 0.25;
/** A running chat keeps a snapshot of its prompt, and one or two of its answer. */
const SNAPSHOTS_PER_SEQUENCE = 3;

/** Allocates the slots for recurrent state. Each is free, held by sequences, or cached: an idle snapshot. */
export class StatePool {
  readonly #slotCount: number;
  readonly #maxSnapshots: number;
  readonly #freed: StateSlot[] = [];
  /** Slots from here on have never been used, and have no memory behind them yet. */
  #firstUnused = 0;
  readonly #snapshots = new Map<Prefix, StateSlot>();
  #guessCount = 0;
  /** The cached slots, least recently used first. */
  readonly #idleGuesses = new LinkedList<StateSlot>();
  readonly #idleOthers = new LinkedList<StateSlot>();
  /** What the step that is being scheduled reads or writes. */
  readonly #inStep: StateSlot[] = [];
  #held = 0;
  #peakUsed = 0;

  constructor({ stateSlots = 0, maxSnapshots = 0 }: StatePoolShape) {
    this.#slotCount = stateSlots;
    this.#maxSnapshots = maxSnapshots;
  }

  /** How many slots `allocate` can give: the free ones and the cached ones. */
  get available(): number {
    return this.#slotCount - this.#held;
  }

  /** Whether there is too little room for all the snapshots of the running sequences. */
  get isCrowded(): boolean {
    return Math.min(this.#maxSnapshots, this.available) < SNAPSHOTS_PER_SEQUENCE * this.#held;
  }

  /** The most guesses worth taking in one prompt. More would evict each other, or in one step crowd out its turn. */
  get maxGuesses(): number {
    return Math.floor(GUESS_SHARE * Math.min(this.#maxSnapshots, this.available));
  }

  stats() {
    const free = this.#slotCount - this.#used;
    return {
      heldStateSlots: this.#held,
      cachedStateSlots: this.#idleGuesses.size + this.#idleOthers.size,
      freeStateSlots: free,
      peakUsedStateSlots: this.#peakUsed,
    };
  }

  resetPeaks(): void {
    this.#peakUsed = this.#used;
  }

  /** Prefers a slot that has been used before, because touching a new one makes the process grow. */
  allocate(): StateSlot {
    if (this.#used === this.#slotCount) assert(this.#evictFor("turn"), "the state pool is exhausted");
    const slot = this.#freed.pop() ?? createSlot(this.#firstUnused++);
    slot.refCount = 1;
    slot.isReadable = false;
    this.#held++;
    this.#peakUsed = Math.max(this.#peakUsed, this.#used);
    return slot;
  }

  /** Adds a reference to a slot that is held or cached. */
  retain(slot: StateSlot): StateSlot {
    if (slot.refCount++ > 0) return slot;
    assert(slot.snapshot, "a free state slot was retained");
    this.#findQueue(slot).remove(slot);
    this.#held++;
    return slot;
  }

  release(slot: StateSlot): void {
    assert(slot.refCount > 0, "a state slot was released twice");
    if (--slot.refCount > 0) return;
    this.#held--;
    if (slot.snapshot) this.#findQueue(slot).append(slot);
    else this.#freed.push(slot);
  }

  /** A step's chunks run in any order, so a slot that one of them uses cannot be reused before `endStep`. */
  useInStep(slot: StateSlot): number {
    this.#inStep.push(this.retain(slot));
    return slot.index;
  }

  endStep(): void {
    for (const slot of this.#inStep) {
      slot.isReadable = true;
      this.release(slot);
    }
    this.#inStep.length = 0;
  }

  findSnapshot(prefix: Prefix): StateSlot | undefined {
    return this.#snapshots.get(prefix);
  }

  /** Evicts a snapshot if need be, so that `allocate` and `addSnapshot` may follow. Returns false if none may go. */
  makeRoomForSnapshot(kind: HitPointKind): boolean {
    const isFull = this.#used === this.#slotCount || this.#snapshots.size >= this.#maxSnapshots;
    return !isFull || this.#evictFor(kind);
  }

  /** The slot must be held. */
  addSnapshot(slot: StateSlot, prefix: Prefix, kind: HitPointKind): void {
    slot.snapshot = { prefix, kind, wasHit: false };
    this.#snapshots.set(prefix, slot);
    if (kind === "guess") this.#guessCount++;
  }

  /** A chat has moved on from a turn that it hits, so that becomes a guess. Any other hit shows a shared prefix. */
  recordHit(prefix: Prefix): void {
    const snapshot = this.#snapshots.get(prefix)?.snapshot;
    assert(snapshot, "a prefix was hit that has no snapshot");
    snapshot.wasHit = true;
    this.refresh(prefix, snapshot.kind === "turn" ? "guess" : "shared");
  }

  /** Makes the prefix's snapshot, if it has one, the most recently used. A shared one stays shared. */
  refresh(prefix: Prefix, kind?: HitPointKind): void {
    const slot = this.#snapshots.get(prefix);
    if (!slot?.snapshot) return;
    this.retain(slot);
    if (kind && slot.snapshot.kind !== "shared") {
      this.#guessCount += Number(kind === "guess") - Number(slot.snapshot.kind === "guess");
      slot.snapshot.kind = kind;
    }
    this.release(slot);
  }

  /** Its slot is freed once nothing holds it. */
  removeSnapshot(prefix: Prefix): void {
    const slot = this.#snapshots.get(prefix);
    if (!slot) return;
    this.retain(slot);
    this.#snapshots.delete(prefix);
    if (slot.snapshot?.kind === "guess") this.#guessCount--;
    slot.snapshot = undefined;
    this.release(slot);
  }

  get #used(): number {
    return this.#firstUnused - this.#freed.length;
  }

  #findQueue({ snapshot }: StateSlot): LinkedList<StateSlot> {
    return snapshot?.kind === "guess" ? this.#idleGuesses : this.#idleOthers;
  }

  #evictFor(kind: HitPointKind): boolean {
    const quota = Math.floor(GUESS_SHARE * this.#snapshots.size);
    const [guess, other] = [this.#idleGuesses.first, this.#idleOthers.first];
    let victim = this.#guessCount > quota ? (guess ?? other) : (other ?? guess);
    if (kind === "guess" && this.#guessCount >= quota) victim = guess;
    if (victim?.snapshot) this.removeSnapshot(victim.snapshot.prefix);
    return victim !== undefined;
  }
}

function createSlot(index: number): StateSlot {
  return { index, refCount: 0, isReadable: false, snapshot: undefined, previous: undefined, next: undefined };
}
