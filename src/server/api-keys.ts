import { createHash } from "node:crypto";
import { ApiError } from "./api-error.ts";

/** Comparing digests leaks nothing of a key through timing. */
const digest = (key: string) => createHash("sha256").update(key).digest("base64");

/** Gives a check of an `authorization` header, which throws a `ApiError`. With no keys, everyone passes. */
export function createKeyCheck(keys: readonly string[]): (authorization: string | undefined) => void {
  const digests = new Set(keys.map(digest));
  return (authorization = "") => {
    if (digests.size === 0) return;
    const key = /^Bearer +(\S+)$/i.exec(authorization)?.[1];
    if (key === undefined) {
      throw new ApiError("unauthorized", 'This server needs an API key. Send "Authorization: Bearer KEY".');
    }
    if (!digests.has(digest(key))) throw new ApiError("unauthorized", "The API key is not one of this server's.");
  };
}
