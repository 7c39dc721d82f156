import type { RequestImage } from "./request-images.ts";

/** Decodes images elsewhere. It answers each job exactly once, even a cancelled one, through `Scheduler.addPixels`. */
export interface ImageDecoder {
  /** `id` is an unfinished choice, and `image` an index into its prompt's images. */
  decode(job: number, id: number, image: number): void;
  cancel(job: number): void;
}

/** Each piece's pixels, or why there are none. */
export type DecodeResult = { pieces: readonly Uint8Array[] } | { error: string };

/** An image that will soon be encoded, and the request to get it from. */
export interface WantedImage {
  image: RequestImage;
  id: number;
  parentId: number;
}

interface DecodeJob extends WantedImage {
  job: number;
  pieces?: readonly Uint8Array[];
}

const countBytes = ({ image, pieces }: Pick<DecodeJob, "image" | "pieces">) =>
  pieces ? image.pixelBytes : image.peakBytes;

/**
 * Holds the images that are decoded or being decoded, within a budget in bytes. An image that exceeds the whole budget
 * is decoded when no other is held.
 */
export class PixelStore {
  peakBytes = 0;
  readonly #budget: number;
  readonly #decoder: ImageDecoder;
  readonly #byKey = new Map<string, DecodeJob>();
  /** A cancelled job stays here, and counts against the budget, until the decoder has let go of it. */
  readonly #unanswered = new Map<number, DecodeJob>();
  #bytes = 0;
  #lastJob = 0;

  constructor(budget: number, decoder: ImageDecoder) {
    this.#budget = budget;
    this.#decoder = decoder;
  }

  get bytes(): number {
    return this.#bytes;
  }

  get isDecoding(): boolean {
    return this.#unanswered.size > 0;
  }

  find({ key }: RequestImage): readonly Uint8Array[] | undefined {
    return this.#byKey.get(key)?.pieces;
  }

  /**
   * Keeps or decodes as many of the first `wanted` images as fit, and drops all others. So an image that is needed
   * sooner takes the memory of one that is needed later.
   */
  keepOnly(wanted: Iterable<WantedImage>): void {
    const kept = new Map<string, WantedImage>();
    let bytes = 0;
    for (const each of wanted) {
      if (kept.has(each.image.key)) continue;
      bytes += countBytes(this.#byKey.get(each.image.key) ?? each);
      if (bytes > this.#budget && kept.size > 0) break;
      kept.set(each.image.key, each);
    }
    for (const [key, held] of this.#byKey) {
      if (kept.has(key)) continue;
      this.#byKey.delete(key);
      if (held.pieces) this.#bytes -= countBytes(held);
      else this.#decoder.cancel(held.job);
    }
    for (const [key, each] of kept) {
      if (this.#byKey.has(key)) continue;
      if (this.#bytes > 0 && this.#bytes + each.image.peakBytes > this.#budget) return;
      this.#startJob({ ...each, job: ++this.#lastJob });
    }
  }

  /** Takes a job's answer. Returns the job, unless it was cancelled. */
  accept(job: number, result: DecodeResult): WantedImage | undefined {
    const held = this.#unanswered.get(job) as DecodeJob;
    this.#unanswered.delete(job);
    this.#bytes -= countBytes(held);
    if (this.#byKey.get(held.image.key) !== held) return undefined;
    if ("error" in result) {
      this.#byKey.delete(held.image.key);
    } else {
      held.pieces = result.pieces;
      this.#bytes += countBytes(held);
    }
    return held;
  }

  #startJob(held: DecodeJob): void {
    this.#byKey.set(held.image.key, held);
    this.#unanswered.set(held.job, held);
    this.#bytes += countBytes(held);
    this.peakBytes = Math.max(this.peakBytes, this.#bytes);
    this.#decoder.decode(held.job, held.id, held.image.index);
  }
}
