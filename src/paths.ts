import { join } from "node:path";

/** The path of a file in this package. It works from `src/` and `dist/`, since both are directly under the root. */
export function packagePath(...parts: string[]): string {
  return join(import.meta.dirname, "..", ...parts);
}
