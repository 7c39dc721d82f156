import { createWriteStream } from "node:fs";
import { pipeline } from "node:stream/promises";
import { HubApiError, listFiles, modelInfo } from "@huggingface/hub";
import { InputError, messageOf } from "../../../errors.ts";
import { hubEndpoint, readAccessToken, readTimeoutSeconds } from "./settings.ts";

const HASH = /^([0-9a-f]{40}|[0-9a-f]{64})$/;

export interface RemoteFile {
  name: string;
  size: number;
  /** The blob's name in the cache: SHA-256 for a file in LFS, and Git's own hash for others. */
  hash: string;
}

function explainStatus(id: string, { statusCode, url }: HubApiError): string {
  const signIn = 'set HF_TOKEN or run "hf auth login"';
  const denied = statusCode === 401 || statusCode === 403;
  // The hub lists a gated model's files for anyone, and refuses only their contents.
  if (denied && url.includes("/resolve/")) {
    return `${id} is gated. Accept its terms at ${hubEndpoint()}/${id}, then ${signIn}.`;
  }
  if (denied || statusCode === 404) {
    return (
      `${id} is neither a folder here nor a model that ${hubEndpoint()} serves (HTTP ${statusCode}). ` +
      `Check the spelling; for a private model, ${signIn}.`
    );
  }
  return `${hubEndpoint()} answered HTTP ${statusCode} for ${id}. Try again later.`;
}

/**
 * Runs `exchange` with a `fetch` that sends the access token and has an idle timeout. `exchange` calls `resetTimeout`
 * whenever data arrives. Any failure becomes an `InputError` that says what to do.
 */
async function withHub<T>(
  id: string,
  exchange: (hubFetch: typeof fetch, resetTimeout: () => void) => Promise<T>,
): Promise<T> {
  const token = readAccessToken();
  const seconds = readTimeoutSeconds();
  const idle = new AbortController();
  const timer = setTimeout(() => idle.abort(new Error(`no data for ${seconds} s`)), seconds * 1000);
  const hubFetch: typeof fetch = (url, init) => {
    const headers = new Headers(init?.headers);
    if (token) headers.set("authorization", `Bearer ${token}`);
    return fetch(url, { ...init, headers, signal: idle.signal });
  };
  try {
    return await exchange(hubFetch, () => timer.refresh());
  } catch (error) {
    if (error instanceof HubApiError) throw new InputError(explainStatus(id, error));
    const cause = (error instanceof Error && error.cause && messageOf(error.cause)) || messageOf(error);
    throw new InputError(
      `Cannot fetch ${id} from ${hubEndpoint()}: ${cause}. ` +
        "Run again to resume, or set HF_HUB_OFFLINE=1 to use only what is cached.",
    );
  } finally {
    clearTimeout(timer);
    idle.abort();
  }
}

/** A hash is used as a file name in the cache, so it must be nothing but a hash. */
function checkHash(hash: string | undefined): string {
  if (hash === undefined || !HASH.test(hash)) throw new Error("its answer is not a model hub's");
  return hash;
}

export function fetchLatestCommit(id: string): Promise<string> {
  return withHub(id, async (fetch) => {
    const info = await modelInfo({
      name: id,
      revision: "main",
      additionalFields: ["sha"],
      hubUrl: hubEndpoint(),
      fetch,
    });
    return checkHash(info.sha);
  });
}

export function fetchListing(id: string, commit: string): Promise<RemoteFile[]> {
  return withHub(id, async (fetch, resetTimeout) => {
    const files = [];
    const repo = { type: "model", name: id } as const;
    for await (const { type, path, size, oid, lfs } of listFiles({
      repo,
      revision: commit,
      hubUrl: hubEndpoint(),
      fetch,
    })) {
      resetTimeout();
      if (type === "file") files.push({ name: path, size, hash: checkHash(lfs?.oid ?? oid) });
    }
    return files;
  });
}

export interface Download {
  id: string;
  commit: string;
  file: RemoteFile;
  /** Called with the number of the file's bytes that are on disk. */
  onBytes(count: number): void;
}

/** Downloads the rest of the file into `target`, which already holds its first `resumeAt` bytes. */
export function fetchContents({ id, commit, file, onBytes }: Download, target: string, resumeAt: number) {
  return withHub(id, async (fetch, resetTimeout) => {
    const url = `${hubEndpoint()}/${id}/resolve/${commit}/${encodeURIComponent(file.name)}`;
    const response = await fetch(url, { headers: resumeAt > 0 ? { range: `bytes=${resumeAt}-` } : {} });
    if (!response.ok || !response.body) throw new HubApiError(url, response.status);
    const resumed = response.status === 206;
    let count = resumed ? resumeAt : 0;
    async function* reportProgress(chunks: AsyncIterable<Uint8Array>) {
      for await (const chunk of chunks) {
        resetTimeout();
        count += chunk.length;
        if (count > file.size) throw new Error(`${file.name} runs past its listed size`);
        onBytes(count);
        yield chunk;
      }
    }
    await pipeline(reportProgress(response.body), createWriteStream(target, { flags: resumed ? "a" : "w" }));
  });
}
