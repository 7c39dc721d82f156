import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:net";
import { onTestFinished } from "vitest";
import { parseAllDocuments } from "yaml";
import { packagePath } from "../../src/paths.ts";

export function manifests(name: string) {
  return parseAllDocuments(readFileSync(packagePath("deploy", name), "utf8")).map((document) => document.toJS());
}

export async function freePort(): Promise<number> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

/** A program that lasts for the current test. */
export function daemon(program: string, args: string[]): void {
  const child = spawn(program, args, { stdio: "ignore" });
  onTestFinished(() => void child.kill("SIGKILL"));
}
