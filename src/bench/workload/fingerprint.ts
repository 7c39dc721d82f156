import { createHash } from "node:crypto";

export function fingerprintOf(parts: Iterable<string | Int32Array>): string {
  const hash = createHash("sha256");
  for (const part of parts) hash.update(`${part.length}:`).update(part);
  return hash.digest("hex").slice(0, 16);
}
