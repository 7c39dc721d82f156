import { statSync } from "node:fs";
import { open } from "node:fs/promises";
import { datasetInfo, listFiles, modelInfo } from "@huggingface/hub";
import { InputError } from "../../../errors.ts";
import { explainGate, InterruptedError, type Repo, repoUrl, withHub } from "./request.ts";
import { HASH, hubEndpoint } from "./settings.ts";

/** The listing of a gated model shows this for each LFS hash, to anyone who has no access. */
const MASKED_HASH = /^\*+$/;

export interface RemoteFile {
  /** Its path in the repository. */
  name: string;
  size: number;
  /** The blob's name in the cache: SHA-256 for a file in LFS, and Git's own hash for others. */
  hash: string;
}

export const readFileSize = (path: string) => statSync(path, { throwIfNoEntry: false })?.size ?? 0;

/** A hash is used as a file name in the cache, so it must be nothing but a hash. */
function checkHash(hash: string | undefined): string {
  if (hash === undefined || !HASH.test(hash)) throw new Error("its answer is not a model hub's");
  return hash;
}

export function fetchCommit(repo: Repo, revision: string): Promise<string> {
  return withHub(repo, async (fetch) => {
    const query = { name: repo.id, revision, additionalFields: ["sha" as const], hubUrl: hubEndpoint(), fetch };
    const info = await (repo.type === "model" ? modelInfo(query) : datasetInfo(query));
    return checkHash(info.sha);
  });
}

export function fetchListing(repo: Repo, commit: string): Promise<RemoteFile[]> {
  return withHub(repo, async (fetch, resetTimeout) => {
    const files = [];
    for await (const { type, path, size, oid, lfs } of listFiles({
      repo: { type: repo.type, name: repo.id },
      revision: commit,
      recursive: true,
      hubUrl: hubEndpoint(),
      fetch,
    })) {
      resetTimeout();
      if (type !== "file") continue;
      const hash = lfs?.oid ?? oid;
      if (MASKED_HASH.test(hash ?? "")) throw new InputError(explainGate(repo));
      files.push({ name: path, size, hash: checkHash(hash) });
    }
    return files;
  });
}

export interface Download {
  repo: Repo;
  commit: string;
  file: RemoteFile;
  /** Called with the number of the file's bytes that are on disk. */
  onBytes(count: number): void;
}

/** Downloads the part of the file that `target` does not hold yet. */
export function fetchContents({ repo, commit, file, onBytes }: Download, target: string): Promise<void> {
  const url = `${repoUrl(repo)}/resolve/${commit}/${file.name.split("/").map(encodeURIComponent).join("/")}`;
  async function fetchRest(hubFetch: typeof fetch, resetTimeout: () => void): Promise<void> {
    const resumeAt = readFileSize(target);
    // A range that starts at the end would be refused.
    if (resumeAt > 0 && resumeAt >= file.size) return;
    const response = await hubFetch(url, { headers: resumeAt > 0 ? { range: `bytes=${resumeAt}-` } : {} });
    const resumed = response.status === 206;
    let count = resumed ? resumeAt : 0;
    await using output = await open(target, resumed ? "a" : "w");
    for await (const chunk of response.body ?? []) {
      resetTimeout();
      count += chunk.length;
      if (count > file.size) throw new Error(`${file.name} runs past its listed size`);
      await output.appendFile(chunk);
      onBytes(count);
    }
    if (count < file.size) throw new InterruptedError(`${file.name} ended early`);
  }
  return withHub(repo, fetchRest, () => readFileSize(target));
}
