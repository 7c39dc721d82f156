import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { OutputFile } from "../../src/cli/output/file.ts";
import { scratchFile, scratchFolder } from "../bench/support.ts";
import { BIN, SAMPLE } from "./support.ts";

test("a file keeps its content until it is replaced, and its permissions after", () => {
  const path = scratchFile("old");
  fs.chmodSync(path, 0o600);
  const file = new OutputFile("--json", path);
  expect(fs.readFileSync(path, "utf8")).toBe("old");
  file.replace("new");
  expect([fs.readFileSync(path, "utf8"), fs.statSync(path).mode & 0o777]).toEqual(["new", 0o600]);
});

test("a link is written through, even before its target exists", () => {
  const link = join(scratchFolder(), "latest.json");
  fs.symlinkSync("first.json", link);
  new OutputFile("--json", link).replace("new");
  expect([fs.readlinkSync(link), fs.readFileSync(link, "utf8")]).toEqual(["first.json", "new"]);
});

test("a pipe is written to, not replaced", () => {
  const pipe = join(scratchFolder(), "pipe");
  execFileSync("mkfifo", [pipe]);
  const reader = fs.openSync(pipe, fs.constants.O_RDONLY | fs.constants.O_NONBLOCK);
  new OutputFile("--csv", pipe).replace("row");
  const received = Buffer.alloc(3);
  fs.readSync(reader, received);
  fs.closeSync(reader);
  expect([received.toString(), fs.statSync(pipe).isFIFO()]).toEqual(["row", true]);
});

test("any number of outputs may be thrown away", () => {
  expect(() =>
    OutputFile.checkDistinct([new OutputFile("--csv", "/dev/null"), new OutputFile("--json", "/dev/null")]),
  ).not.toThrow();
});

test("/dev/stdout that the shell sent to a log adds to the log", () => {
  const path = scratchFile("earlier\n");
  const log = fs.openSync(path, "a");
  execFileSync(process.execPath, [BIN, "dataset", SAMPLE, "--json", "/dev/stdout"], {
    stdio: ["ignore", log, "ignore"],
  });
  fs.closeSync(log);
  expect(fs.readFileSync(path, "utf8")).toMatch(/^earlier\n\{\n {2}"records": 32,/);
});
