// From a chat's images to their places in its prompt. Only headers are read here, and the pixels when they are asked for.
import { availableParallelism } from "node:os";
import { resolve } from "node:path";
import { setImmediate as nextTurn } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { InputError } from "../../errors.ts";
import { CallThread } from "../call-thread.ts";
import { type ChatImage, invalidPart } from "../chat/messages.ts";
import type { ImageSource } from "../chat/types.ts";
import { FieldError } from "../field-error.ts";
import type { PixelSize } from "../models/vision.ts";
import { startThread } from "../threads.ts";
import { checkFileSize, type ImageFile, refuseWebAddress } from "./image-file.ts";
import type { ImageCall, ImageTask, InspectedImage } from "./image-worker.ts";
import type { ImagePlan, ImageProcessor } from "./processors.ts";
import { Semaphore } from "./semaphore.ts";
import type { ImageLoader, PromptImage } from "./types.ts";

export interface ImageConfig {
  processor: ImageProcessor;
  placeholderId: number;
  /** The path of the native library, which resizes. */
  library: string;
  /** In one prompt. */
  maxImages?: number | undefined;
  maxImagePixels?: number | undefined;
}

export interface ImageOptions {
  /** Cancels reading and tokenizing. */
  signal?: AbortSignal | undefined;
  /**
   * Gets every image that is not a data URL, so that no file is read. The message of its `InputError` is put after
   * the image's name.
   */
  fetchImage?: ((url: string) => Promise<Uint8Array>) | undefined;
}

export interface PlannedImage {
  hash: string;
  plan: ImagePlan;
  loader: ImageLoader;
}

const DEFAULT_MAX_IMAGES = 32;
/** Where Pillow warns of a decompression bomb. */
const DEFAULT_MAX_IMAGE_PIXELS = 89_478_485;
/** JPEG's limit. A resize's tables grow with the longer side. */
const MAX_SIDE = 65_535;
const MAX_THREADS = 4;
const CORES_PER_THREAD = 4;
/** Each holds its file in memory. */
const INSPECTIONS_AT_ONCE = 4;

/** Copying this much takes under a millisecond. */
const COPY_BYTES = 2 ** 19;

/** A string is a data URL. */
type HeldFile = { path: string } | { data: string | Uint8Array };

const isDataUrl = (text: string) => /^data:/i.test(text.slice(0, 5));

function parseFileUrl(url: string): string {
  try {
    return fileURLToPath(url);
  } catch {
    throw new InputError("is not a valid file URL. Give its path");
  }
}

async function locateImage(source: ImageSource, { fetchImage }: ImageOptions): Promise<HeldFile> {
  if (source instanceof Uint8Array) return { data: source };
  const text = String(source);
  if (isDataUrl(text)) return { data: text };
  if (fetchImage) return { data: await fetchImage(text) };
  if (/^file:/i.test(text)) return { path: parseFileUrl(text) };
  refuseWebAddress(text);
  return { path: resolve(text) };
}

/** Posting many megabytes would copy them all at once, and stall every stream of this thread. */
async function copyForTransfer(file: HeldFile, signal: AbortSignal | undefined): Promise<ImageFile> {
  if ("path" in file) return file;
  const { data } = file;
  const copy = Buffer.allocUnsafeSlow(data.length);
  for (let at = 0; at < data.length; at += COPY_BYTES) {
    if (at > 0) await nextTurn();
    signal?.throwIfAborted();
    if (typeof data === "string") copy.write(data.slice(at, at + COPY_BYTES), at, "latin1");
    else copy.set(data.subarray(at, at + COPY_BYTES), at);
  }
  return { bytes: copy.buffer, isDataUrl: typeof data === "string" };
}

const MAX_SHOWN_PATH = 200;

/** An image's errors have no subject, as in "is not a regular file". This puts the image's name first. */
function nameImage({ source, path }: ChatImage, options: ImageOptions, error: unknown): never {
  if (!(error instanceof InputError)) throw error;
  const isPath = typeof source === "string" && !isDataUrl(source) && !options.fetchImage;
  const name = isPath && source.length <= MAX_SHOWN_PATH ? `(${source}) ` : "";
  throw invalidPart(path, (spelling) => name + (error instanceof FieldError ? error.render(spelling) : error.message));
}

const listPieces = ({ stages }: ImagePlan) => stages.flatMap(({ pieces }) => pieces);
const listRuns = ({ text }: ImagePlan) => text.filter((run) => typeof run === "number");
const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);

export const countImageTokens = (images: readonly PlannedImage[]) => sum(images.flatMap(({ plan }) => listRuns(plan)));

/** Nothing is counted as freed, since the garbage collector may not run before the last stage. */
function countResizeBytes(original: PixelSize, { stages }: ImagePlan): number {
  const pixels = stages.map(({ source, size, crop = size }, at) => {
    const from = (source === "previous" && stages[at - 1]?.size) || original;
    // Between its two passes, a resize holds an image with one side done.
    return Math.max(from.width * crop.height, crop.width * from.height) + crop.width * crop.height;
  });
  return Int32Array.BYTES_PER_ELEMENT * sum(pixels);
}

export class ImageInputs {
  readonly placeholderId: number;
  readonly #config: ImageConfig;
  readonly #inspections = new Semaphore(INSPECTIONS_AT_ONCE);
  readonly #closed = new AbortController();
  #threads: CallThread<ImageCall>[] = [];

  constructor(config: ImageConfig) {
    this.placeholderId = config.placeholderId;
    this.#config = config;
  }

  close(): void {
    this.#closed.abort(new Error("The engine is closed."));
    for (const thread of this.#threads) void thread.close();
  }

  /** Checks a chat's images. They go one at a time, so that a chat with many does not delay the others. */
  async plan(images: readonly ChatImage[], options: ImageOptions): Promise<PlannedImage[]> {
    const { maxImages = DEFAULT_MAX_IMAGES } = this.#config;
    if (images.length > maxImages) {
      throw new FieldError(
        "messages",
        ({ field, option }) =>
          `${field("messages")} has ${images.length} images, and the limit is ${maxImages}. Give fewer, or raise ${option("maxImages")}.`,
      );
    }
    const planned: PlannedImage[] = [];
    for (const image of images) {
      planned.push(await this.#planImage(image, options).catch((error) => nameImage(image, options, error)));
    }
    return planned;
  }

  /** Finds each piece's placeholders in the tokenized prompt. */
  place(images: readonly PlannedImage[], prompt: Int32Array): PromptImage[] {
    const { placeholderId } = this;
    const found = prompt.reduce((count, token) => count + Number(token === placeholderId), 0);
    const expected = countImageTokens(images);
    if (found !== expected) {
      throw new InputError(
        `The prompt has ${found} image tokens, but its images need ${expected}. Use the model's own tokenizer.`,
      );
    }
    let end = 0;
    return images.map(({ hash, plan }) => {
      const runs = listRuns(plan);
      const pieces = listPieces(plan).map(({ width, height }, at) => {
        const [start, tokens] = [prompt.indexOf(placeholderId, end), runs[at] as number];
        end = start + tokens;
        return { width, height, start, tokens };
      });
      return { hash, pieces };
    });
  }

  async #planImage(image: ChatImage, options: ImageOptions): Promise<PlannedImage> {
    const file = await locateImage(image.source, options);
    const heldBytes = "path" in file ? 0 : file.data.length;
    checkFileSize(heldBytes);
    const { hash, decodeBytes, ...size } = await this.#inspections.run(() =>
      this.#call<InspectedImage>({ method: "inspect" }, file, options.signal),
    );
    this.#checkSize(size);
    const plan = this.#config.processor(size);
    const pixelBytes = sum(listPieces(plan).map(({ width, height }) => 3 * width * height));
    const decode = (signal: AbortSignal) =>
      this.#call<Uint8Array<ArrayBuffer>[]>(
        { method: "decode", hash, filter: plan.filter, stages: plan.stages },
        file,
        signal,
      ).catch((error) => nameImage(image, options, error));
    const peakBytes = 2 * heldBytes + decodeBytes + countResizeBytes(size, plan) + pixelBytes;
    return { hash, plan, loader: { pixelBytes, peakBytes, heldBytes, decode } };
  }

  #checkSize({ width, height }: PixelSize): void {
    const { maxImagePixels = DEFAULT_MAX_IMAGE_PIXELS } = this.#config;
    if (Math.max(width, height) > MAX_SIDE) {
      throw new InputError(`is ${width}x${height}, and the limit for a side is ${MAX_SIDE} pixels. Scale it down`);
    }
    if (width * height <= maxImagePixels) return;
    throw new FieldError(
      "messages",
      ({ option }) =>
        `is ${width}x${height}, and the limit is ${maxImagePixels} pixels. Scale it down, or raise ${option("maxImagePixels")}`,
    );
  }

  async #call<T>(task: ImageTask, held: HeldFile, signal: AbortSignal | undefined): Promise<T> {
    const file = await copyForTransfer(held, signal);
    this.#closed.signal.throwIfAborted();
    signal?.throwIfAborted();
    return this.#chooseThread().call<T>({ ...task, file }, signal, "bytes" in file ? [file.bytes] : []);
  }

  /** Threads start when they are needed. One that has died fails only its own calls. */
  #chooseThread(): CallThread<ImageCall> {
    this.#threads = this.#threads.filter(({ ended }) => !ended.signal.aborted);
    const [idlest] = this.#threads.toSorted((a, b) => a.pendingCalls - b.pendingCalls);
    const isFull = this.#threads.length >= Math.min(MAX_THREADS, availableParallelism() / CORES_PER_THREAD);
    if (idlest && (isFull || idlest.pendingCalls === 0)) return idlest;
    const { library } = this.#config;
    const thread = new CallThread<ImageCall>("image decoder", startThread("image", { library }));
    this.#threads.push(thread);
    return thread;
  }
}
