import { readFile } from "node:fs/promises";
import { setImmediate } from "node:timers/promises";
import { InputError, messageOf } from "../../errors.ts";
import type { ImageSource } from "../datasets/conversation.ts";
import { findMediaType } from "../datasets/image-files.ts";
import { drawJpeg } from "./synthetic-jpeg.ts";

export interface LoadedImage {
  mediaType: string;
  /** ASCII, ready to be placed in a request's body. */
  base64: Buffer;
}

const PIECE_BYTES = 160 << 10;

/** This thread's last image. They are encoded one at a time, so a hundred waiting images stall it no longer than one. */
let queue: Promise<unknown> = Promise.resolve();

/** The thread reads its sockets between pieces. */
async function encode(bytes: number, pieces: Iterable<Buffer>): Promise<Buffer> {
  const base64 = Buffer.allocUnsafe(4 * Math.ceil(bytes / 3));
  let written = 0;
  let rest: Buffer = Buffer.alloc(0);
  for (const piece of pieces) {
    const pending = Buffer.concat([rest, piece]);
    const whole = pending.length - (pending.length % 3);
    written += base64.write(pending.toString("base64", 0, whole), written, "latin1");
    rest = pending.subarray(whole);
    await setImmediate();
  }
  base64.write(rest.toString("base64"), written, "latin1");
  return base64;
}

function encodeInTurn(bytes: number, pieces: Iterable<Buffer>): Promise<Buffer> {
  const encoded = queue.then(() => encode(bytes, pieces));
  queue = encoded.catch(() => {}).then(() => {});
  return encoded;
}

function* split(bytes: Buffer): Generator<Buffer> {
  for (let at = 0; at < bytes.length; at += PIECE_BYTES) yield bytes.subarray(at, at + PIECE_BYTES);
}

async function loadFile(path: string): Promise<LoadedImage> {
  const bytes = await readFile(path).catch((error) => {
    throw new InputError(`Can't read the image ${path} any more: ${messageOf(error)}.`);
  });
  const mediaType = findMediaType(bytes);
  if (!mediaType) throw new InputError(`The image ${path} changed after it was checked. Run again.`);
  return { mediaType, base64: await encodeInTurn(bytes.length, split(bytes)) };
}

/** Nothing is kept, so memory follows the requests in flight and not the dataset. A file is sent as its own bytes. */
export async function loadImage(source: ImageSource): Promise<LoadedImage> {
  if (source.kind === "file") return loadFile(source.path);
  const { bytes, pieces } = drawJpeg(source.width, source.height, source.seed);
  return { mediaType: "image/jpeg", base64: await encodeInTurn(bytes, pieces) };
}
