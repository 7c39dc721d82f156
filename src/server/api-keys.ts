import { createHash } from "node:crypto";
import { ApiError } from "./api-error.ts";

/** Keys are compared by digest, so that timing reveals nothing about them. */
const digest = (key: string) => createHash("sha256").update(key).digest("base64");

/** Checks an `authorization` header. Gives the key's digest, or throws an `ApiError`. */
export type KeyCheck = (authorization: string | undefined) => string;

/** With no keys, every client passes, and its digest is empty. */
export function createKeyCheck(keys: readonly string[]): KeyCheck {
  const digests = new Set(keys.map(digest));
  return (authorization = "") => {
    if (digests.size === 0) return "";
    const key = /^Bearer +(\S+)$/i.exec(authorization)?.[1];
    if (key === undefined) {
      throw new ApiError("unauthorized", 'This server needs an API key. Send "Authorization: Bearer KEY".');
    }
    const keyDigest = digest(key);
    if (digests.has(keyDigest)) return keyDigest;
    throw new ApiError("unauthorized", "The API key is not one of this server's.");
  };
}
