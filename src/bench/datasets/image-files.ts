import { closeSync, openSync, readSync, realpathSync, statSync } from "node:fs";
import { isAbsolute, relative, resolve, sep } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { megabytes, printable } from "../words.ts";
import type { ImageSource } from "./conversation.ts";
import { isTemporaryFolder } from "./temporary.ts";

/** OpenAI's limit for one image. */
export const MAX_IMAGE_BYTES = 20e6;
/** In pixels, for a synthetic image. It is Anthropic's limit, and gives about `MAX_IMAGE_BYTES`. */
export const MAX_IMAGE_SIDE = 8000;

const HEADER_BYTES = 16;
/** Each is matched against a file's first bytes in hex. */
const HEADERS = Object.entries({
  "image/jpeg": /^ffd8ff/,
  "image/png": /^89504e470d0a1a0a/,
  "image/gif": /^474946383[79]61/,
  "image/webp": /^52494646.{8}57454250/,
  "image/bmp": /^424d.{8}0{8}/,
  "image/tiff": /^(49492a00|4d4d002a)/,
});

/** Undefined if the bytes do not start as an image does. */
export function findMediaType(bytes: Buffer): string | undefined {
  const header = bytes.toString("hex", 0, HEADER_BYTES);
  return HEADERS.find(([, start]) => start.test(header))?.[0];
}

/** A URL is for the server to fetch. Anything else is a path. */
export function isImageUrl(text: string): boolean {
  return /^(data:|[a-z][a-z\d+.-]+:\/\/)/i.test(text);
}

function isInside(folder: string, path: string): boolean {
  const route = relative(folder, path);
  return route.split(sep)[0] !== ".." && !isAbsolute(route);
}

function readHeader(path: string): Buffer {
  const header = Buffer.alloc(HEADER_BYTES);
  const file = openSync(path, "r");
  try {
    return header.subarray(0, readSync(file, header));
  } finally {
    closeSync(file);
  }
}

function findImage(name: string, folders: readonly string[]): string {
  const advice = "Name the images' folder with --image-dir";
  // A Parquet file's images are unpacked into a folder that the user never sees.
  const shown = folders.filter((folder) => !isTemporaryFolder(folder));
  const found = folders
    .map((folder) => resolve(folder, name))
    .find((path) => statSync(path, { throwIfNoEntry: false }));
  const path = found && realpathSync.native(found);
  // A dataset may come from anyone, and what it names is uploaded.
  if (!path || !folders.some((folder) => isInside(folder, path))) {
    if (shown.length === 0) throw new Error(`the dataset has no folder of its own. ${advice}`);
    if (!path) throw new Error(`there is no such file in ${shown.join(" or ")}. ${advice}`);
    throw new Error(`it is ${path}, outside ${shown.join(" and ")}. To allow another folder, name it with --image-dir`);
  }
  const stats = statSync(path);
  if (!stats.isFile()) throw new Error("it is not a file");
  if (stats.size > MAX_IMAGE_BYTES) {
    throw new Error(`it has ${megabytes(stats.size)}, and the limit is ${megabytes(MAX_IMAGE_BYTES)}. Scale it down`);
  }
  if (!findMediaType(readHeader(path))) throw new Error("it is not a JPEG, PNG, GIF, WebP, BMP or TIFF file");
  return path;
}

/** Finds the image that a record names in the first of `folders` that has it. They are real paths, with no symlinks. */
export function checkImageFile(name: string, folders: readonly string[]): ImageSource {
  try {
    return { kind: "file", path: findImage(name, folders) };
  } catch (error) {
    throw new InputError(`Can't send the image "${printable(name, 200)}": ${printable(messageOf(error), 1000)}.`);
  }
}
