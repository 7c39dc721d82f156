// What `generate` loads before its first token. Each package costs every start some milliseconds, and so does each file.
import { statSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { Shell } from "./support.ts";

/** Node's first use of locale data takes 20 ms. */
const FORBID_LOCALES = `
  const forbid = () => process.exit(99);
  for (const name of Object.getOwnPropertyNames(Intl)) Intl[name] = new Proxy(Intl[name], { construct: forbid });
  Number.prototype.toLocaleString = String.prototype.localeCompare = forbid;`;

test("generate loads a few CommonJS bundles, a few packages and no locale data, on all of its threads", async () => {
  const shell = new Shell({ NODE_DEBUG: "esm,module", NODE_OPTIONS: "--require ./forbid-locales.cjs" });
  writeFileSync(shell.path("forbid-locales.cjs"), FORBID_LOCALES);
  const flags = ["--max-tokens", "1", "--log-level", "error"];
  const { status, stderr } = await shell.run("generate", tinyModel("llama3"), "Hello", ...flags);
  expect(status).toBe(0);
  expect(stderr).not.toContain("Storing file://");

  const loaded = [...new Set(Array.from(stderr.matchAll(/: load "([^"]+)/g), ([, path]) => path))];
  const packages = loaded.flatMap((path) => /.*node_modules\/((?:@[^/]+\/)?[^/]+)/.exec(path)?.[1] ?? []);
  expect([...new Set(packages)].filter((name) => !name.startsWith("@koromix/"))).toEqual(["koffi"]);
  const own = loaded.filter((path) => path.startsWith(packagePath("dist")));
  expect(own).toContain(packagePath("dist/bundle/engine-worker.cjs"));
  expect(own.filter((path) => !path.startsWith(packagePath("dist/bundle")))).toEqual([]);
  expect(own.length).toBeLessThan(16);
  expect(own.reduce((sum, path) => sum + statSync(path).size, 0)).toBeLessThan(1_050_000);
});
