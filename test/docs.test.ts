import { existsSync, readdirSync, readFileSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { packagePath } from "../src/paths.ts";

const read = (path) => readFileSync(packagePath(path), "utf8");
const readProse = (path) => read(path).replace(/^```.*?^```/gms, "");
const listFiles = (folder) =>
  readdirSync(packagePath(folder), { recursive: true })
    .map((name) => join(folder, String(name)))
    .filter((path) => statSync(packagePath(path)).isFile());
const findCodeSpans = (text) => [...text.matchAll(/`([^`]+)`/g)].map(([, code]) => code);
const isPath = (code) => /^(src|native|test|scripts|deploy|benchmarks)\/[\w./-]*$/.test(code);

const MANUAL = listFiles("docs").filter((path) => path.endsWith(".md"));
const PAGES = ["README.md", "CHANGELOG.md", "datasets/README.md", ...MANUAL];

/** As GitHub derives them from headings. */
function listAnchors(page) {
  return [...readProse(page).matchAll(/^#+ (.*)$/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-"),
  );
}

function findBrokenLinks(page, text) {
  const links = [...text.matchAll(/\]\((?!https?:)([^)]+)\)/g)].map(([, link]) => link);
  return links.filter((link) => {
    const [file, anchor] = link.split("#");
    const target = file ? join(dirname(page), file) : page;
    return !existsSync(packagePath(target)) || (anchor !== undefined && !listAnchors(target).includes(anchor));
  });
}

/** A name in a table row must be in the file that the row names before it. Any other may be in any source file. */
function findUnknownNames(text) {
  const allSource = [...listFiles("src"), ...listFiles("native")].map(read).join("\n");
  return text.split("\n").flatMap((line) => {
    let source = allSource;
    return findCodeSpans(line).filter((code) => {
      if (isPath(code) && line.startsWith("|") && !code.endsWith("/")) source = read(code);
      if (!/^#?\w+((\.|::)\w+)*$/.test(code)) return false;
      return !code.split(/\.|::/).every((name) => new RegExp(`(?<!\\w)${name}\\b`).test(source));
    });
  });
}

test.each(PAGES)("the links, anchors and source paths in %s resolve", (page) => {
  const text = readProse(page);
  expect(findBrokenLinks(page, text)).toEqual([]);
  expect(findCodeSpans(text).filter((code) => isPath(code) && !existsSync(packagePath(code)))).toEqual([]);
});

test("the README lists every page of the manual", () => {
  expect(MANUAL.filter((page) => !read("README.md").includes(`](${page})`))).toEqual([]);
});

test("every function that the architecture page names is in its file", () => {
  expect(findUnknownNames(readProse("docs/architecture.md"))).toEqual([]);
});

test("those checks notice a wrong link, anchor or name", () => {
  const links = "[a](cli.md#engine-flags) [b](gone.md) [c](cli.md#gone) [d](#gone)";
  expect(findBrokenLinks("docs/models.md", links)).toEqual(["gone.md", "cli.md#gone", "#gone"]);
  const names = "| `native/api.cpp` | `lb_submit`, `buildGraph` |\n`buildGraph` and `Engine.noSuchMethod`";
  expect(findUnknownNames(names)).toEqual(["buildGraph", "Engine.noSuchMethod"]);
});
