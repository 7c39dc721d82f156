import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { packagePath } from "../src/paths.ts";

/** Where results, settings and converted models are kept between runs. */
export function outputPath(name = ""): string {
  const folder = packagePath("build", "bench");
  mkdirSync(folder, { recursive: true });
  return join(folder, name);
}
