/**
 * Schedules the vision encoder. An image goes through three stages, each only a little ahead of the next: it is decoded
 * into the pixel store, its pieces are encoded into the encoder cache, and prefill chunks read them from there.
 *
 * Prompts with images prefill one at a time, oldest first, and a piece is encoded when the next chunk reaches it. So a
 * prompt streams through the cache, which need only hold one piece, and nothing waits for a younger request's slots.
 * Whatever is evicted or dropped too soon is decoded and encoded again.
 */
import { EncoderCache } from "../cache/encoder-cache.ts";
import { type Chunk, type EncoderWork, NO_SLOT, type PieceLayout } from "../executor.ts";
import type { PromptPiece } from "../media/types.ts";
import type { TokenBudget } from "./capacity.ts";
import { type ImageDecoder, PixelStore, type WantedImage } from "./pixel-store.ts";
import type { Request } from "./request.ts";
import type { RequestImages, RequestPiece } from "./request-images.ts";
import type { Sequence } from "./sequence.ts";

export interface EncoderConfig {
  /** The encoder cache's size. A slot holds the encoder's output for one token. */
  encoderSlots?: number | undefined;
  /** The budget for images that are decoded or being decoded. */
  imageMemoryBytes?: number | undefined;
}

/** What the scheduler needs to know of a vision model. */
export interface EncoderModel {
  /** For each slice of a piece's encoding, how many prompt tokens would take as long. */
  listSliceCosts(piece: PromptPiece): readonly number[];
  layOut(piece: PromptPiece): PieceLayout;
  /** Only with M-RoPE: the positions of `length` tokens from `start`, in a prompt that has these pieces. */
  listPositions?: ((pieces: readonly PromptPiece[], start: number, length: number) => Int32Array) | undefined;
}

export interface VisionSetup {
  model: EncoderModel;
  decoder: ImageDecoder;
}

/** Images are decoded ahead until they are this many, and also make this many steps' work. */
const LOOKAHEAD = { images: 4, steps: 3 };

export class EncoderScheduler {
  readonly pixels: PixelStore;
  readonly #model: EncoderModel;
  readonly #cache: EncoderCache;
  /** The piece whose encoding has started and not ended. Its cache entry cannot be read yet. */
  #unfinished: { key: string; nextSlice: number } | undefined;
  #counters = { encodedImages: 0, reusedImages: 0 };

  constructor({ encoderSlots = 0, imageMemoryBytes = 0 }: EncoderConfig, { model, decoder }: VisionSetup) {
    this.pixels = new PixelStore(imageMemoryBytes, decoder);
    this.#model = model;
    this.#cache = new EncoderCache(encoderSlots);
  }

  stats() {
    const { bytes: pixelBytes, peakBytes: peakPixelBytes } = this.pixels;
    return { ...this.#counters, usedEncoderSlots: this.#cache.usedSlots, pixelBytes, peakPixelBytes };
  }

  resetStats(): void {
    this.#counters = { encodedImages: 0, reusedImages: 0 };
    this.pixels.peakBytes = this.pixels.bytes;
  }

  evictAll(): void {
    this.#unfinished = undefined;
    this.#cache.evictAll();
  }

  /** Call it when no request is left. Only finished encoder output stays. */
  releaseAll(): void {
    this.#abandonUnfinished();
    this.pixels.keepOnly([]);
  }

  beginStep(): void {
    this.#cache.beginStep();
  }

  /** The encoding that a request has yet to start, in prompt tokens. */
  estimateCost(request: Request): number {
    return this.#listMissing(request).reduce((sum, piece) => sum + this.#sumCost(piece), 0);
  }

  /** Whether the next piece that the request must encode is not decoded yet. */
  lacksPixels(request: Request): boolean {
    const [next] = this.#listMissing(request);
    return next !== undefined && !this.pixels.find(next.image);
  }

  /**
   * Adds to `work` what the sequence's next chunk needs, as far as the budget goes. Returns how long that chunk may be,
   * which is up to the first piece that is still not encoded.
   */
  encodeForChunk(images: RequestImages, sequence: Sequence, budget: TokenBudget, work: EncoderWork[]): number {
    const { computed } = sequence;
    for (const piece of images.listPiecesFrom(computed)) {
      const isReached = !budget.isSpent && piece.start < computed + budget.measureChunk(sequence);
      if (!isReached || !this.#encode(piece, budget, work)) return Math.max(0, piece.start - computed);
    }
    return Number.POSITIVE_INFINITY;
  }

  /** Sets the chunk's encoder slots and M-RoPE positions. */
  describeChunk(images: RequestImages, chunk: Chunk): void {
    const { start, length } = chunk;
    if (chunk.sample) for (const image of images.images) this.#count(image, "reusedImages");
    if (start >= images.end) {
      const position = this.#model.listPositions?.(images.pieces, start, 1)[0];
      chunk.positionDelta = (position ?? start) - start;
      return;
    }
    chunk.positions = this.#model.listPositions?.(images.pieces, start, length);
    chunk.encoderSlots = new Int32Array(length).fill(NO_SLOT);
    for (const piece of images.listPiecesFrom(start)) {
      const offset = piece.start - start;
      if (offset >= length) break;
      const slots = this.#cache.pin(piece.key) as Int32Array;
      chunk.encoderSlots.set(slots.subarray(Math.max(0, -offset), length - offset), Math.max(0, offset));
    }
  }

  /** Decodes the images that the next few steps will encode. `requests` come in the order in which they will prefill. */
  decodeAhead(requests: Iterable<Request>, stepTokens: number): void {
    this.pixels.keepOnly(this.#listWanted(requests, LOOKAHEAD.steps * stepTokens));
  }

  *#listWanted(requests: Iterable<Request>, lookaheadTokens: number): Generator<WantedImage> {
    const keys = new Set<string>();
    let tokens = 0;
    for (const request of requests) {
      for (const piece of this.#listMissing(request)) {
        const { image } = piece;
        if (!keys.has(image.key)) {
          if (keys.size >= LOOKAHEAD.images && tokens >= lookaheadTokens) return;
          keys.add(image.key);
          yield { image, id: request.spec.id, parentId: request.parentId };
        }
        tokens += piece.tokens + this.#sumCost(piece);
      }
    }
  }

  /** The pieces that the request's prefill will reach, and that the encoder cache lacks. */
  #listMissing(request: Request): RequestPiece[] {
    const isMissing = ({ key }: RequestPiece) => !this.#cache.has(key);
    // This check is much cheaper than the prefix cache lookup.
    if (!request.images?.pieces.some(isMissing)) return [];
    return request.images.listPiecesFrom(request.findPrefillPosition()).filter(isMissing);
  }

  #sumCost(piece: RequestPiece): number {
    return this.#model.listSliceCosts(piece).reduce((sum, cost) => sum + cost, 0);
  }

  /** Starts or continues a piece's encoding. Returns whether this step's chunks can read its output. */
  #encode(piece: RequestPiece, budget: TokenBudget, work: EncoderWork[]): boolean {
    const isCached = this.#cache.pin(piece.key) !== undefined;
    if (isCached && this.#unfinished?.key !== piece.key) return true;
    const next = isCached ? { from: this.#unfinished?.nextSlice as number } : this.#start(piece);
    if (!next) return false;
    const costs = this.#model.listSliceCosts(piece);
    let to = next.from;
    while (to < costs.length && !budget.isSpent) budget.spendOnEncoder(costs[to++] as number);
    work.push({ ...next, to });
    this.#unfinished = to < costs.length ? { key: piece.key, nextSlice: to } : undefined;
    return to === costs.length;
  }

  /** Returns undefined if the piece must wait for its pixels, or for slots that this step's chunks read. */
  #start(piece: RequestPiece): Omit<EncoderWork, "to"> | undefined {
    const { image, index, key, tokens, width, height } = piece;
    const pixels = this.pixels.find(image)?.[index];
    if (!pixels) return undefined;
    this.#abandonUnfinished();
    const slots = this.#cache.allocate(key, tokens);
    if (!slots) return undefined;
    this.#count(image, "encodedImages");
    return { piece: { ...this.#model.layOut(piece), pixels, width, height }, slots, from: 0 };
  }

  #abandonUnfinished(): void {
    if (this.#unfinished) this.#cache.remove(this.#unfinished.key);
    this.#unfinished = undefined;
  }

  #count(image: RequestPiece["image"], counter: "encodedImages" | "reusedImages"): void {
    if (!image.isCounted) this.#counters[counter]++;
    image.isCounted = true;
  }
}
