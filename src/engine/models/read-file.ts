import { existsSync, statSync } from "node:fs";
import { open, readFile } from "node:fs/promises";
import { InputError, messageOf } from "../../errors.ts";
import { type Fields, isObject, isShallow } from "../../json.ts";

const LFS_POINTER_START = "version https://git-lfs.github.com/spec/";

export function isFile(path: string): boolean {
  return existsSync(path) && !statSync(path).isDirectory();
}

function unreadable(path: string, error: unknown): InputError {
  return new InputError(`Cannot read ${path}: ${messageOf(error)}`);
}

/** Up to `length` bytes from `position`, and the size of the whole file. */
export async function readBytes(
  path: string,
  position: number,
  length: number,
): Promise<{ bytes: Buffer; fileSize: number }> {
  try {
    await using file = await open(path);
    const { buffer, bytesRead } = await file.read(Buffer.alloc(length), 0, length, position);
    return { bytes: buffer.subarray(0, bytesRead), fileSize: (await file.stat()).size };
  } catch (error) {
    throw unreadable(path, error);
  }
}

/** A clone made without Git LFS has a few lines of text in place of each large file. */
function checkLfsPointer(path: string, bytes: Buffer): void {
  if (bytes.toString("utf8", 0, LFS_POINTER_START.length) === LFS_POINTER_START) {
    throw new InputError(`${path} is a Git LFS pointer, not the file itself. Run "git lfs pull" in its folder.`);
  }
}

export async function refuseLfsPointer(path: string): Promise<void> {
  checkLfsPointer(path, (await readBytes(path, 0, LFS_POINTER_START.length)).bytes);
}

export async function readWholeFile(path: string): Promise<Buffer> {
  const bytes = await readFile(path).catch((error) => Promise.reject(unreadable(path, error)));
  checkLfsPointer(path, bytes);
  return bytes;
}

export async function readText(path: string): Promise<string> {
  return new TextDecoder().decode(await readWholeFile(path));
}

export function parseJsonObject(text: string, source: string): Fields {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new InputError(`${source} is not valid JSON (${messageOf(error)}). Correct it or download it again.`);
  }
  if (!isObject(value)) throw new InputError(`${source} must hold a JSON object.`);
  return value;
}

export async function readJsonObject(path: string): Promise<Fields> {
  const text = await readText(path);
  const value = parseJsonObject(text, path);
  if (!isShallow(value, text.length)) throw new InputError(`${path} is nested too deeply. Download it again.`);
  return value;
}
