import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, readdir, readFile, rename, symlink, writeFile } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { InputError, messageOf } from "../../../errors.ts";
import { isObject } from "../../../json.ts";
import { notify } from "../../options.ts";
import { isFile } from "../read-file.ts";
import type { HubOptions, Source } from "../source.ts";
import type { RemoteFile } from "./client.ts";
import type { Repo } from "./request.ts";
import { cacheFolder, findOfflineVariable, HASH } from "./settings.ts";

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

/** A branch or tag stays at the commit that is cached for it. The hub is asked only if there is none. */
async function resolveCommit(repo: Repo, root: string): Promise<string> {
  const { id, revision = "main" } = repo;
  const ref = HASH.test(revision) ? undefined : join(root, "refs", revision);
  const cached = ref && existsSync(ref) ? (await readFile(ref, "utf8")).trim() : revision;
  if (HASH.test(cached) && existsSync(join(root, "snapshots", cached))) return cached;
  const offline = findOfflineVariable();
  if (offline) {
    const absent = repo.type === "model" ? "is neither a folder here nor" : "is not";
    const problem = existsSync(root) ? `has no revision "${revision}"` : absent;
    throw new InputError(`${id} ${problem} cached in ${cacheFolder()}. Unset ${offline}.`);
  }
  const commit = await (await loadClient()).fetchCommit(repo, revision);
  await mkdir(join(root, "snapshots", commit), { recursive: true });
  if (ref) await createAtomically(ref, (temporary) => writeFile(temporary, commit));
  return commit;
}

/** The file names in the listing that `hf download` saves. Like Python's client, this ignores one that it cannot read. */
async function readSavedListing(path: string): Promise<string[] | undefined> {
  const saved: unknown = await readFile(path, "utf8")
    .then(JSON.parse)
    .catch(() => undefined);
  return isObject(saved) && saved.format_version === 1 && isObject(saved.files) ? Object.keys(saved.files) : undefined;
}

/** One commit of a hub model or dataset, cached in the layout of Python's `huggingface_hub`. The network is used only on a miss. */
export class HubSource implements Source {
  name: string;
  readonly folder: string;
  readonly #repo: Repo;
  readonly #root: string;
  readonly #commit: string;
  #listing: Promise<RemoteFile[]> | undefined;
  #names: Promise<string[] | undefined> | undefined;

  private constructor(repo: Repo, root: string, commit: string) {
    const offline = findOfflineVariable();
    this.name = offline ? `${repo.id} (as cached, since ${offline} is set)` : repo.id;
    this.folder = join(root, "snapshots", commit);
    this.#repo = repo;
    this.#root = root;
    this.#commit = commit;
  }

  static open(id: string, options: HubOptions, type: Repo["type"] = "model"): Promise<HubSource> {
    const repo = { ...options, id, type };
    const root = join(cacheFolder(), `${type}s--${id.replace("/", "--")}`);
    return withCacheErrors(async () => new HubSource(repo, root, await resolveCommit(repo, root)));
  }

  async has(file: string): Promise<boolean> {
    if (isFile(join(this.folder, file))) return true;
    const absenceMarker = join(this.#root, ".no_exist", this.#commit, file);
    if (isFile(absenceMarker)) return false;
    const names = await this.#listNames();
    if (!names) return false;
    if (names.includes(file)) return true;
    if (file === "" || names.some((name) => name.startsWith(join(file, "/")))) return false;
    // The marker only saves a request, so a read-only cache can do without it.
    await createAtomically(absenceMarker, (temporary) => writeFile(temporary, "")).catch(() => {});
    return false;
  }

  async list(): Promise<string[]> {
    const names = await this.#listNames();
    return names?.filter((name) => !name.includes("/")) ?? withCacheErrors(() => readdir(this.folder));
  }

  /** Those in folders too. */
  async listAll(): Promise<string[]> {
    return (await this.#listNames()) ?? withCacheErrors(() => readdir(this.folder, { recursive: true }));
  }

  async fetch(names: readonly string[]): Promise<void> {
    const missing = names.filter((name) => !existsSync(join(this.folder, name)));
    if (missing.length === 0) return;
    const files = (await this.#listRemoteFiles()).filter(({ name }) => missing.includes(name));
    const label = `Downloading ${files.length === 1 ? files[0]?.name : `${files.length} files`}`;
    const total = files.reduce((sum, { size }) => sum + size, 0);
    const report = (done: number, finished: boolean) =>
      this.#repo.onProgress?.({ label, done, total, unit: "bytes", finished });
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

  /** All of the repository's files, or undefined if the cache is all there is. */
  #listNames(): Promise<string[] | undefined> {
    this.#names ??= this.#findNames();
    return this.#names;
  }

  async #findNames(): Promise<string[] | undefined> {
    if (findOfflineVariable()) return undefined;
    const saved = await readSavedListing(join(this.#root, "trees", `${this.#commit}.json`));
    if (saved) return saved;
    try {
      return (await this.#listRemoteFiles()).map(({ name }) => name);
    } catch (error) {
      // Older versions of Python's client save no listing, so only the hub knows whether their cache is complete.
      if (!(error instanceof InputError) || (await withCacheErrors(() => readdir(this.folder))).length === 0)
        throw error;
      notify(this.#repo, `Using only the files of ${this.name} that are cached. ${error.message}`);
      this.name = `${this.name} (as cached, since the hub did not list its files)`;
      return undefined;
    }
  }

  #listRemoteFiles(): Promise<RemoteFile[]> {
    this.#listing ??= loadClient().then((client) => client.fetchListing(this.#repo, this.#commit));
    return this.#listing;
  }

  async #download(file: RemoteFile, onBytes: (count: number) => void): Promise<void> {
    const blob = join(this.#root, "blobs", file.hash);
    await mkdir(dirname(blob), { recursive: true });
    const { downloadBlob } = await loadDownloader();
    await downloadBlob({ repo: this.#repo, commit: this.#commit, file, onBytes }, blob);
    const link = join(this.folder, file.name);
    await createAtomically(link, (temporary) => symlink(relative(dirname(link), blob), temporary));
  }
}
