// Turns a dataset's name into a plain file on disk: from stdin, a pipe, the hub, gzip or Parquet.
import { constants, createReadStream, openSync, type Stats } from "node:fs";
import { open, realpath, stat } from "node:fs/promises";
import { Socket } from "node:net";
import { dirname, extname, join, resolve } from "node:path";
import { pipeline, type Readable } from "node:stream";
import { isatty } from "node:tty";
import { createGunzip } from "node:zlib";
import { InputError, messageOf } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import type { LocalFile } from "./source.ts";
import { withTemporaryFolder, writeWithinLimits } from "./temporary.ts";

export interface UnpackedFile extends LocalFile {
  /** In lower case, and without `.gz`. Undefined for a stream or an archive whose name does not give its format. */
  extension: string | undefined;
  /** The format that it was converted from. */
  convertedFrom?: "Parquet";
  /** Real paths, in which its images may lie. */
  imageFolders: string[];
}

const STDIN = /^(-|\/dev\/stdin|\/dev\/fd\/0)$/;
const URL_START = /^(hf|https?):\/\//i;
const END_BYTES = 2 ** 14;
const CHUNK_BYTES = 2 ** 18;

/** Whether `dataset` names something other than a path. */
export const isStdinOrUrl = (dataset: string) => STDIN.test(dataset) || URL_START.test(dataset);

function cannotRead(name: string, error: unknown): InputError {
  const missing = (error as NodeJS.ErrnoException).code === "ENOENT";
  const cause = missing
    ? "no such file. Give a file, hf://datasets/OWNER/NAME/FILE, or a synthetic dataset like random:in=512,out=128"
    : messageOf(error);
  return new InputError(`Can't read the dataset ${name}: ${cause}.`);
}

/** How a file starts and ends, as Latin-1 and with no BOM. */
export async function readEnds({ name, path }: LocalFile): Promise<[head: string, tail: string]> {
  try {
    await using file = await open(path);
    const readAt = async (position: number) => {
      const { buffer, bytesRead } = await file.read({ buffer: Buffer.alloc(END_BYTES), position });
      return buffer.toString("latin1", 0, bytesRead).replace(/^\xef\xbb\xbf/, "");
    };
    return [await readAt(0), await readAt(Math.max(0, (await file.stat()).size - END_BYTES))];
  } catch (error) {
    throw cannotRead(name, error);
  }
}

/** Gives the path of the copy. */
function copyToTemporaryFile(name: string, openStream: () => Readable, explain: (error: unknown) => Error) {
  async function* chunks() {
    try {
      yield* openStream();
    } catch (error) {
      throw explain(error);
    }
  }
  return withTemporaryFolder(name, async (folder) => {
    const path = join(folder, "dataset");
    await writeWithinLimits(name, chunks(), path);
    return path;
  });
}

async function gunzip(file: UnpackedFile, onProgress?: ProgressListener): Promise<UnpackedFile> {
  const { name } = file;
  const progress = { label: "Unpacking the dataset", total: (await stat(file.path)).size, unit: "bytes" } as const;
  const openStream = () => {
    const packed = createReadStream(file.path);
    // A failure reaches the reader through the last stream.
    const unpacked = pipeline(packed, createGunzip({ chunkSize: CHUNK_BYTES }), () => {});
    packed.on("data", () => onProgress?.({ ...progress, done: packed.bytesRead, finished: false }));
    return unpacked;
  };
  const explain = (error: unknown) =>
    new InputError(`${name} is a damaged gzip file (${messageOf(error)}). Copy or download it again.`);
  const path = await copyToTemporaryFile(name, openStream, explain);
  onProgress?.({ ...progress, done: progress.total, finished: true });
  return { ...file, path, extension: file.extension || undefined };
}

async function unpack(packed: UnpackedFile, onProgress?: ProgressListener): Promise<UnpackedFile> {
  const file = (await readEnds(packed))[0].startsWith("\x1f\x8b") ? await gunzip(packed, onProgress) : packed;
  const [head, tail] = await readEnds(file);
  // A line of text may start with these letters too.
  if (!head.startsWith("PAR1") || !(tail.endsWith("\0PAR1") || head.includes("\0"))) return file;
  const { convertParquet } = await import("./parquet.ts");
  return withTemporaryFolder(file.name, async (folder) => ({
    name: file.name,
    path: await convertParquet(file, folder, onProgress),
    extension: ".jsonl",
    convertedFrom: "Parquet",
    imageFolders: [...file.imageFolders, await realpath(folder)],
  }));
}

const findExtension = (name: string) => extname(name.toLowerCase().replace(/\.gz$/, ""));

async function readStream(
  name: string,
  openStream: () => Readable,
  onProgress?: ProgressListener,
): Promise<UnpackedFile> {
  const path = await copyToTemporaryFile(name, openStream, (error) => cannotRead(name, error));
  return unpack({ name, path, extension: findExtension(name) || undefined, imageFolders: [] }, onProgress);
}

/** A file stream would block a thread while the writer is silent, and then not even Ctrl-C could end the process. */
const openPipe = (path: string) =>
  new Socket({ fd: openSync(path, constants.O_RDONLY | constants.O_NONBLOCK), writable: false });

/** A stream can be read only once, and a command may open its dataset many times. */
const opened = new Map<string, Promise<UnpackedFile>>();

function openOnce(key: string, openFile: () => Promise<UnpackedFile>): Promise<UnpackedFile> {
  const file = opened.get(key) ?? openFile();
  opened.set(key, file);
  return file;
}

async function statDataset(name: string): Promise<Stats> {
  try {
    const stats = await stat(name);
    if (stats.isDirectory()) throw new Error("it is a folder; name the file in it");
    if (!stats.isFile() && !stats.isFIFO()) throw new Error("it is neither a file nor a pipe");
    return stats;
  } catch (error) {
    throw cannotRead(name, error);
  }
}

export async function openLocalFile(name: string, onProgress?: ProgressListener): Promise<UnpackedFile> {
  if (STDIN.test(name)) {
    if (isatty(0))
      throw new InputError(`The dataset ${name} is stdin, which is a terminal. Pipe a file in, or name one.`);
    return openOnce("stdin", () => readStream("stdin", () => process.stdin, onProgress));
  }
  const extension = findExtension(name);
  if (URL_START.test(name)) {
    return openOnce(name, async () => {
      const path = await (await import("./hub.ts")).fetchHubDataset(name, onProgress);
      return unpack({ name, path, extension, imageFolders: [] }, onProgress);
    });
  }
  const stats = await statDataset(name);
  if (stats.isFIFO()) return openOnce(resolve(name), () => readStream(name, () => openPipe(name), onProgress));
  const imageFolders = [await realpath(dirname(name))];
  const version = `${resolve(name)} ${stats.size} ${stats.ctimeMs}`;
  const file = await (opened.get(version) ?? unpack({ name, path: name, extension, imageFolders }, onProgress));
  if (file.path !== name) opened.set(version, Promise.resolve(file));
  return { ...file, name };
}
