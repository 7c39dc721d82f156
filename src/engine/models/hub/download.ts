import { createHash } from "node:crypto";
import { createReadStream, existsSync, statSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { lock } from "proper-lockfile";
import { InputError } from "../../../errors.ts";
import { fetchContents, type RemoteFile, type Transfer } from "./client.ts";

const GIT_HASH_LENGTH = 40;
const LOCK_POLL_MS = 200;

const sizeOf = (path: string) => statSync(path, { throwIfNoEntry: false })?.size ?? 0;

async function matchesHash(path: string, { hash, size }: RemoteFile): Promise<boolean> {
  const digest = hash.length === GIT_HASH_LENGTH ? createHash("sha1").update(`blob ${size}\0`) : createHash("sha256");
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) digest.update(chunk);
  return digest.digest("hex") === hash;
}

/** Waits while another process downloads. A dead one's lock goes stale in ten seconds. */
async function acquire(path: string, onWait: () => void): Promise<() => Promise<void>> {
  for (;;) {
    try {
      // The hash decides whether a file is whole, so losing the lock (to a suspended laptop, say) is no reason to crash.
      return await lock(path, { realpath: false, onCompromised: () => {} });
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ELOCKED") throw error;
      onWait();
      await sleep(LOCK_POLL_MS);
    }
  }
}

/** The file appears at `blob` only once its hash is right. A partial download is resumed. */
export async function downloadBlob(transfer: Transfer, blob: string): Promise<void> {
  // Python's client does not see our lock, so it must not share our partial file.
  const partial = `${blob}.llmbench.incomplete`;
  const release = await acquire(partial, () => transfer.onBytes(sizeOf(partial)));
  try {
    if (existsSync(blob)) return;
    const { file, id } = transfer;
    if (!existsSync(partial) || sizeOf(partial) < file.size) await fetchContents(transfer, partial, sizeOf(partial));
    if (!(await matchesHash(partial, file))) {
      await rm(partial);
      throw new InputError(
        `${file.name} of ${id} arrived damaged: its hash is wrong. Run again to download it afresh.`,
      );
    }
    await rename(partial, blob);
  } finally {
    // It rejects only for a lock that was lost, or that will go stale by itself.
    await release().catch(() => {});
  }
}
