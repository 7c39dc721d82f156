import { createHash } from "node:crypto";
import { ApiError } from "./api-error.ts";

/** Keys are compared by digest, so that timing reveals nothing about them. */
const digest = (key: string) => createHash("sha256").update(key).digest("base64");

/** Creates a check of the `authorization` header, which throws an `ApiError`. With no keys, every client passes. */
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
