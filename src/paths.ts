import { join } from "node:path";

/** A file of this package. Both `src/` and `dist/` sit directly under its root. */
export function packagePath(...parts: string[]): string {
  return join(import.meta.dirname, "..", ...parts);
}
