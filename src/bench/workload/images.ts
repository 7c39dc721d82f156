import { readFile } from "node:fs/promises";
import { setImmediate } from "node:timers/promises";
import { InputError, messageOf } from "../../errors.ts";
import { isObject } from "../../json.ts";
import type { ImageSource, Part } from "../datasets/conversation.ts";
import { findMediaType } from "../datasets/image-files.ts";
import { planJpeg } from "./synthetic-jpeg.ts";
import type { BenchPrompt } from "./types.ts";

export interface LoadedImage {
  mediaType: string;
  /** ASCII, ready to be placed in a request's body. */
  base64: Buffer;
}

export function partsIn(prompt: BenchPrompt): Part[] {
  return Array.isArray(prompt) ? prompt.flatMap(({ content }) => (Array.isArray(content) ? content : [])) : [];
}

export function sourceOf(part: Part): ImageSource | undefined {
  const { url } = Object(part.image_url);
  return isObject(url) ? (url as ImageSource) : undefined;
}

/** The prompt with a URL, or bytes, in the place of each local image. */
export function withImageUrls(prompt: BenchPrompt, urlOf: (source: ImageSource) => string | Uint8Array): BenchPrompt {
  if (!Array.isArray(prompt)) return prompt;
  const withUrl = (part: Part) => {
    const source = sourceOf(part);
    return source ? { ...part, image_url: { ...Object(part.image_url), url: urlOf(source) } } : part;
  };
  return prompt.map((message) =>
    Array.isArray(message.content) ? { ...message, content: message.content.map(withUrl) } : message,
  );
}

/** A multiple of three, so that each piece is whole in base64. V8 would map fresh pages for a string of 128 kB. */
const PIECE_BYTES = 24 << 10;
const PIECES_PER_TURN = 4;

/** This thread's last image. They are encoded one at a time, so a hundred waiting images stall it no longer than one. */
let queue: Promise<unknown> = Promise.resolve();

/** Each synthetic image is drawn over the last, which has been encoded by then. */
let canvas: ArrayBufferLike | undefined;

async function draw(width: number, height: number, seed: number): Promise<Buffer> {
  const { jpeg, steps } = planJpeg(width, height, seed, canvas);
  canvas = jpeg.buffer;
  for (const step of steps) {
    await setImmediate();
    step();
  }
  return jpeg;
}

/** The thread reads its sockets every few pieces. Small pieces also keep their strings cheap to collect. */
async function encode(bytes: Buffer): Promise<Buffer> {
  const base64 = Buffer.allocUnsafe(4 * Math.ceil(bytes.length / 3));
  for (let at = 0; at < bytes.length; at += PIECE_BYTES) {
    if (at % (PIECES_PER_TURN * PIECE_BYTES) === 0) await setImmediate();
    base64.write(bytes.toString("base64", at, at + PIECE_BYTES), (at / 3) * 4, "latin1");
  }
  return base64;
}

function encodeInTurn(getBytes: () => Buffer | Promise<Buffer>): Promise<Buffer> {
  const encoded = queue.then(getBytes).then(encode);
  queue = encoded.catch(() => {}).then(() => {});
  return encoded;
}

async function loadFile(path: string): Promise<LoadedImage> {
  const bytes = await readFile(path).catch((error) => {
    throw new InputError(`Can't read the image ${path} any more: ${messageOf(error)}.`);
  });
  const mediaType = findMediaType(bytes);
  if (!mediaType) throw new InputError(`The image ${path} changed after it was checked. Run again.`);
  return { mediaType, base64: await encodeInTurn(() => bytes) };
}

/** Nothing is kept, so memory follows the requests in flight and not the dataset. A file is sent as its own bytes. */
export async function loadImage(source: ImageSource): Promise<LoadedImage> {
  if (source.kind === "file") return loadFile(source.path);
  return {
    mediaType: "image/jpeg",
    base64: await encodeInTurn(() => draw(source.width, source.height, source.seed)),
  };
}
