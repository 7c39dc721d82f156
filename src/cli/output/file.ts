import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { devNull } from "node:os";
import { basename, dirname, join, resolve, sep } from "node:path";
import { getSystemErrorMap } from "node:util";
import { InputError, messageOf } from "../../errors.ts";

export function causeOf(error: unknown): string {
  return getSystemErrorMap().get((error as NodeJS.ErrnoException).errno ?? 0)?.[1] ?? messageOf(error);
}

function identityOf({ dev, ino }: fs.Stats): string {
  return `${dev}:${ino}`;
}

/** Follows links, even to a file that is yet to be written. */
function resolveDestination(path: string): string {
  if (!fs.existsSync(dirname(path))) throw new Error(`the folder ${dirname(path)} does not exist`);
  const folder = fs.realpathSync(dirname(path));
  const isLink = fs.lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink();
  return isLink ? resolveDestination(resolve(folder, fs.readlinkSync(path))) : join(folder, basename(path));
}

/** Writers in two containers may have the same process id. */
function temporaryBeside(path: string): string {
  return join(dirname(path), `.llmbench-${randomUUID()}.tmp`);
}

type Destination =
  /** Our own stdout or stderr under any name. Opening it again would write over what else goes there. */
  | { kind: "stream"; stream: NodeJS.WriteStream; identity: string }
  /** A device or pipe, which a rename would replace. */
  | { kind: "device"; path: string; identity: string | undefined }
  | { kind: "file"; path: string; identity: string; mode: number | undefined };

function checkDestination(path: string): Destination {
  if (path === "") throw new Error("the path is empty");
  if (path === devNull) return { kind: "device", path, identity: undefined };
  const stats = fs.statSync(path, { throwIfNoEntry: false });
  if (stats?.isDirectory() || path.endsWith(sep)) throw new Error("it is a folder; name a file in it");
  if (stats) {
    const identity = identityOf(stats);
    const stream = [process.stdout, process.stderr].find(({ fd }) => identityOf(fs.fstatSync(fd)) === identity);
    if (stream) return { kind: "stream", stream, identity };
    fs.accessSync(path, fs.constants.W_OK);
    if (!stats.isFile()) return { kind: "device", path, identity };
  }
  const destination = resolveDestination(path);
  // Permissions don't tell of every folder that takes no new file, so try one.
  const trial = temporaryBeside(destination);
  fs.writeFileSync(trial, "");
  fs.rmSync(trial);
  return { kind: "file", path: destination, identity: stats ? identityOf(stats) : destination, mode: stats?.mode };
}

/** The paths of the files that no output may overwrite, by name. */
export type Inputs = Record<string, string | undefined>;

/** A result file whose path was checked before the run. It is left as it was until there is something to write. */
export class OutputFile {
  /** As it was given. */
  readonly path: string;
  readonly #name: string;
  readonly #destination: Destination;
  #descriptor: number | undefined;

  constructor(flag: string, path: string) {
    this.path = path;
    this.#name = `${flag} ${path}`;
    try {
      this.#destination = checkDestination(path === "-" ? "/dev/stdout" : path);
    } catch (error) {
      throw new InputError(`Can't write ${this.#name}: ${causeOf(error)}.`);
    }
  }

  /** Refuses outputs that would overwrite one of `inputs`, or each other. */
  static checkDistinct(outputs: (OutputFile | undefined)[], inputs: Inputs = {}): void {
    const taken = new Map<string, string>();
    for (const [name, path] of Object.entries(inputs)) {
      if (path !== undefined && fs.existsSync(path)) taken.set(identityOf(fs.statSync(path)), name);
    }
    for (const output of outputs.filter((each) => each !== undefined)) {
      const { identity } = output.#destination;
      if (identity === undefined) continue;
      const other = taken.get(identity);
      if (other) throw new InputError(`${output.#name} is the same file as ${other}. Give it another path.`);
      taken.set(identity, output.#name);
    }
  }

  get isStdout(): boolean {
    return this.#destination.kind === "stream" && this.#destination.stream === process.stdout;
  }

  /** What the file holds now. */
  read(): string {
    const destination = this.#destination;
    if (destination.kind !== "file" || !fs.existsSync(destination.path)) return "";
    return new TextDecoder().decode(fs.readFileSync(destination.path));
  }

  /** Replaces the file, whole or not at all. */
  replace(text: string): void {
    const destination = this.#destination;
    if (destination.kind !== "file") {
      this.append(text);
      return;
    }
    const temporary = temporaryBeside(destination.path);
    try {
      fs.writeFileSync(temporary, text, { mode: destination.mode });
      fs.renameSync(temporary, destination.path);
    } catch (error) {
      fs.rmSync(temporary, { force: true });
      throw this.failure(error);
    }
  }

  /** Adds to what the file holds, whole or not at all. */
  append(text: string): void {
    const destination = this.#destination;
    if (destination.kind !== "file") {
      this.#write(text, "a");
      return;
    }
    const { size } = fs.statSync(destination.path);
    try {
      fs.appendFileSync(destination.path, text);
    } catch (error) {
      fs.truncateSync(destination.path, size);
      throw this.failure(error);
    }
  }

  /** With links followed. Undefined for a pipe or a terminal. */
  protected get realPath(): string | undefined {
    return this.#destination.kind === "file" ? this.#destination.path : undefined;
  }

  /** Writes at once, so that a crash loses nothing. The first call empties the file. */
  stream(text: string): void {
    this.#write(text, "w");
  }

  /** For a command that streams to very many files. */
  close(): void {
    if (this.#descriptor !== undefined) fs.closeSync(this.#descriptor);
    this.#descriptor = undefined;
  }

  /** False of a pipe or a terminal, where what was written has gone. */
  get isRegular(): boolean {
    return this.#destination.kind === "file";
  }

  /** Takes back the last `bytes` that `stream` wrote, by writing the longer `text` over them. */
  amend(bytes: number, text: string): void {
    try {
      const descriptor = this.#descriptor as number;
      const replacement = Buffer.from(text);
      const position = fs.fstatSync(descriptor).size - bytes;
      fs.writeFileSync(descriptor, replacement.subarray(bytes));
      fs.writeSync(descriptor, replacement, 0, bytes, position);
    } catch (error) {
      throw this.failure(error);
    }
  }

  #write(text: string, openFlags: "a" | "w"): void {
    const destination = this.#destination;
    try {
      if (destination.kind === "stream") destination.stream.write(text);
      else {
        this.#descriptor ??= fs.openSync(destination.path, openFlags);
        fs.writeFileSync(this.#descriptor, text);
      }
    } catch (error) {
      throw this.failure(error);
    }
  }

  protected failure(error: unknown): Error {
    return new Error(`Could not write ${this.#name}: ${causeOf(error)}.`, { cause: error });
  }
}

export function optionalOutput(flag: string, path: string | undefined): OutputFile | undefined {
  return path === undefined ? undefined : new OutputFile(flag, path);
}

export function jsonText(value: unknown): string {
  return `${JSON.stringify(value, null, 2)}\n`;
}

/** Text for people yields stdout to a result file that is sent there. */
export function readerStream(outputs: (OutputFile | undefined)[]): NodeJS.WriteStream {
  return outputs.some((output) => output?.isStdout) ? process.stderr : process.stdout;
}
