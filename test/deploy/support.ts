import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { onTestFinished } from "vitest";
import { parseAllDocuments } from "yaml";
import { packagePath } from "../../src/paths.ts";

export function manifests(name: string) {
  return parseAllDocuments(readFileSync(packagePath("deploy", name), "utf8")).map((document) => document.toJS());
}

/** A program that lasts for the current test. */
export function daemon(program: string, args: string[]): void {
  const child = spawn(program, args, { stdio: "ignore" });
  onTestFinished(() => void child.kill("SIGKILL"));
}
