// `@huggingface/hub` lists files, but its `downloadFileToCacheDir` is not used. Tried at 2.17.11 against a mock hub, it
// restarted from byte 0 after a dropped connection, and cached wrong bytes without checking the hash. It also reports
// no progress, takes no lock, and does not write the `refs/main` that an offline start needs.
import { createHash } from "node:crypto";
import { createReadStream, existsSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { lock } from "proper-lockfile";
import { InputError } from "../../../errors.ts";
import { type Download, fetchContents, type RemoteFile, readFileSize } from "./client.ts";

const GIT_HASH_LENGTH = 40;
const LOCK_POLL_MS = 200;

async function matchesHash(path: string, { hash, size }: RemoteFile): Promise<boolean> {
  const digest = hash.length === GIT_HASH_LENGTH ? createHash("sha1").update(`blob ${size}\0`) : createHash("sha256");
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) digest.update(chunk);
  return digest.digest("hex") === hash;
}

/** Waits while another process downloads the file. The lock of a process that died goes stale in ten seconds. */
async function acquireLock(path: string, onWait: () => void): Promise<() => Promise<void>> {
  for (;;) {
    try {
      // A suspended laptop can lose the lock. That need not crash the process, since the hash is checked afterwards.
      return await lock(path, { realpath: false, onCompromised: () => {} });
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ELOCKED") throw error;
      onWait();
      await sleep(LOCK_POLL_MS);
    }
  }
}

/** The file appears at `blob` only once its hash is right. A partial download is resumed. */
export async function downloadBlob(download: Download, blob: string): Promise<void> {
  // Python's client does not see our lock, so it must not share our partial file.
  const partial = `${blob}.llmbench.incomplete`;
  const release = await acquireLock(partial, () => download.onBytes(readFileSize(partial)));
  try {
    const { file, repo } = download;
    // Another process may have fetched it. If the user deleted a link to a damaged blob, the blob must not be reused.
    if (existsSync(blob) && (await matchesHash(blob, file))) return;
    await fetchContents(download, partial);
    if (!(await matchesHash(partial, file))) {
      await rm(partial);
      throw new InputError(
        `${file.name} of ${repo.id} arrived damaged: its hash is wrong. Run again to download it afresh.`,
      );
    }
    await rename(partial, blob);
  } finally {
    // Releasing fails only if the lock was lost or cannot be removed, and such a lock goes stale by itself.
    await release().catch(() => {});
  }
}
