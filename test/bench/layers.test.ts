import { readdirSync, readFileSync } from "node:fs";
import { dirname, join, sep } from "node:path";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";

/**
 * A folder may import those before it in its own half. Both halves share the loose files, which import neither.
 * `run` joins the halves, so it may import anything, and nothing imports it.
 */
const HALVES = [
  ["experiment"],
  ["datasets", "workload", "targets", "load"],
  ["report", "saved", "compare", "sweep", "overview", "html"],
];

const folderOf = (path: string) => (path.includes(sep) ? path.split(sep)[0] : undefined);

function mayImport(from: string | undefined, to: string | undefined): boolean {
  if (to === undefined || to === ".." || from === "run") return true;
  return HALVES.some((half) => half.includes(to) && half.indexOf(to) <= half.indexOf(from));
}

// Biome would need a block of settings for each folder.
test("imports within src/bench point one way", () => {
  const root = packagePath("src/bench");
  const files = readdirSync(root, { recursive: true, encoding: "utf8" }).filter((file) => file.endsWith(".ts"));
  const imports = files.flatMap((file) =>
    [...readFileSync(join(root, file), "utf8").matchAll(/(?:from |import\()"(\.[^"]*)"/g)].map(([, path]) => ({
      file,
      imported: join(dirname(file), path),
    })),
  );
  expect(imports.length).toBeGreaterThan(files.length);
  expect(imports.filter(({ file, imported }) => !mayImport(folderOf(file), folderOf(imported)))).toEqual([]);
});
