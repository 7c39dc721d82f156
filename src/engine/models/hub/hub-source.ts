import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, readdir, readFile, rename, symlink, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { InputError, messageOf } from "../../../errors.ts";
import type { ProgressListener } from "../../../progress.ts";
import type { Source } from "../source.ts";
import type { RemoteFile } from "./client.ts";
import { cacheFolder, isOffline } from "./settings.ts";

// Loaded on demand, so that a cached model does not pay for them at start-up.
const loadClient = () => import("./client.ts");
const loadDownloader = () => import("./download.ts");

/** Creates a file under a temporary name and renames it, so that other processes never see it half written. */
async function createAtomically(path: string, make: (temporary: string) => Promise<void>): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  const temporary = `${path}.${randomUUID()}`;
  await make(temporary);
  await rename(temporary, path);
}

async function withCacheErrors<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (!(error instanceof Error && "syscall" in error)) throw error;
    throw new InputError(`Cannot use the model cache: ${messageOf(error)}. Set HF_HOME to a writable folder.`);
  }
}

/** One commit of a hub model, cached in the layout of Python's `huggingface_hub`. The network is used only on a miss. */
export class HubSource implements Source {
  readonly name: string;
  readonly #root: string;
  readonly #commit: string;
  readonly #onProgress: ProgressListener | undefined;
  readonly folder: string;
  #listing: Promise<RemoteFile[]> | undefined;

  private constructor(name: string, root: string, commit: string, onProgress: ProgressListener | undefined) {
    this.name = name;
    this.#root = root;
    this.#commit = commit;
    this.#onProgress = onProgress;
    this.folder = join(root, "snapshots", commit);
  }

  static open(id: string, onProgress: ProgressListener | undefined): Promise<HubSource> {
    return withCacheErrors(async () => {
      const root = join(cacheFolder(), `models--${id.replace("/", "--")}`);
      const ref = join(root, "refs", "main");
      let commit = existsSync(ref) ? (await readFile(ref, "utf8")).trim() : "";
      if (commit === "" || !existsSync(join(root, "snapshots", commit))) {
        if (isOffline()) {
          throw new InputError(`${id} is neither a folder here nor cached in ${cacheFolder()}. Unset HF_HUB_OFFLINE.`);
        }
        commit = await (await loadClient()).fetchLatestCommit(id);
        await mkdir(join(root, "snapshots", commit), { recursive: true });
        await createAtomically(ref, (temporary) => writeFile(temporary, commit));
      }
      return new HubSource(
        isOffline() ? `${id} (as cached, since HF_HUB_OFFLINE is set)` : id,
        root,
        commit,
        onProgress,
      );
    });
  }

  async has(file: string): Promise<boolean> {
    if (existsSync(join(this.folder, file))) return true;
    const absenceMarker = join(this.#root, ".no_exist", this.#commit, file);
    if (isOffline() || existsSync(absenceMarker)) return false;
    if ((await this.list()).includes(file)) return true;
    await withCacheErrors(() => createAtomically(absenceMarker, (temporary) => writeFile(temporary, "")));
    return false;
  }

  async list(): Promise<string[]> {
    return isOffline()
      ? withCacheErrors(() => readdir(this.folder))
      : (await this.#listRemoteFiles()).map(({ name }) => name);
  }

  async fetch(names: readonly string[]): Promise<void> {
    const missing = names.filter((name) => !existsSync(join(this.folder, name)));
    if (missing.length === 0) return;
    const files = (await this.#listRemoteFiles()).filter(({ name }) => missing.includes(name));
    const label = `Downloading ${files.length === 1 ? files[0]?.name : `${files.length} files`}`;
    const total = files.reduce((sum, { size }) => sum + size, 0);
    const report = (done: number, finished: boolean) =>
      this.#onProgress?.({ label, done, total, unit: "bytes", finished });
    let done = 0;
    report(done, false);
    try {
      for (const file of files) {
        await withCacheErrors(() => this.#download(file, (count) => report(done + count, false)));
        done += file.size;
      }
    } finally {
      report(done, true);
    }
  }

  #listRemoteFiles(): Promise<RemoteFile[]> {
    this.#listing ??= loadClient().then((client) => client.fetchListing(this.name, this.#commit));
    return this.#listing;
  }

  async #download(file: RemoteFile, onBytes: (count: number) => void): Promise<void> {
    const blobs = join(this.#root, "blobs");
    await mkdir(blobs, { recursive: true });
    const { downloadBlob } = await loadDownloader();
    await downloadBlob({ id: this.name, commit: this.#commit, file, onBytes }, join(blobs, file.hash));
    await createAtomically(join(this.folder, file.name), (temporary) =>
      symlink(join("..", "..", "blobs", file.hash), temporary),
    );
  }
}
