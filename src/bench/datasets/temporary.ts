// A dataset is read more than once, and out of order. So one that can only be streamed is first written to a file.
import { createWriteStream, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { InputError, messageOf } from "../../errors.ts";
import { MAX_RECORD_BYTES } from "./source.ts";

/** Stops a small archive, or a pipe that never ends, from filling the disk. */
export const MAX_UNPACKED_BYTES = 10e9;

/** No record, in any text format, ends without one of these. */
const RECORD_ENDS = ["\n", "\r", '"'].map((character) => character.charCodeAt(0));

const PREFIX = "llmbench-dataset-";
const folders = new Set<string>();

export const isTemporaryFolder = (folder: string) => basename(folder).startsWith(PREFIX);

function removeFolder(folder: string): void {
  rmSync(folder, { recursive: true, force: true });
  folders.delete(folder);
}

function removeAll(): void {
  for (const folder of folders) removeFolder(folder);
}

/** Ctrl-C and SIGTERM end in an `exit` event. These signals do not, unless something else handles them. */
function removeAndDie(signal: NodeJS.Signals): void {
  if (process.listenerCount(signal) > 0) return;
  removeAll();
  process.kill(process.pid, signal);
}

/**
 * Gives `fill` a private folder, which lasts until the process exits, or until `fill` fails. `fill` must explain its
 * own failures to read, since any system error is taken for a failure to write.
 */
export async function withTemporaryFolder<T>(name: string, fill: (folder: string) => Promise<T>): Promise<T> {
  if (!process.listeners("exit").includes(removeAll)) {
    process.on("exit", removeAll).prependOnceListener("SIGHUP", removeAndDie);
    process.prependOnceListener("SIGQUIT", removeAndDie);
  }
  let folder: string | undefined;
  try {
    folder = mkdtempSync(join(tmpdir(), PREFIX));
    folders.add(folder);
    return await fill(folder);
  } catch (error) {
    if (folder) removeFolder(folder);
    if (!(error instanceof Error && "syscall" in error)) throw error;
    const isFull = /^(ENOSPC|EDQUOT)/.test(error.message);
    throw new InputError(
      `Can't unpack ${name} into ${tmpdir()}: ${isFull ? "the disk is full" : messageOf(error)}. ` +
        "Set TMPDIR to a writable folder with room for it.",
    );
  }
}

/** Writes `chunks` to `path`, and refuses them as soon as they pass a limit. */
export function writeWithinLimits(
  name: string,
  chunks: AsyncIterable<Buffer> | Iterable<Buffer>,
  path: string,
  maxBytes = MAX_UNPACKED_BYTES,
): Promise<void> {
  async function* checked() {
    let bytes = 0;
    let unended = 0;
    for await (const chunk of chunks) {
      bytes += chunk.length;
      unended = RECORD_ENDS.some((end) => chunk.includes(end)) ? 0 : unended + chunk.length;
      if (unended > MAX_RECORD_BYTES) {
        throw new InputError(`${name} has a record that is larger than ${MAX_RECORD_BYTES / 2 ** 20} MiB. Remove it.`);
      }
      if (bytes > maxBytes) {
        throw new InputError(
          `${name} holds over ${maxBytes / 1e9} GB, the most that is unpacked. Give a part of it, or a plain file.`,
        );
      }
      yield chunk;
    }
  }
  return pipeline(checked, createWriteStream(path, { highWaterMark: 1 << 20 }));
}
