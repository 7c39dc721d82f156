import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { openFileLimit } from "../open-file-limit.ts";
import { LIMITS } from "./limits.ts";
import { bind } from "./listener.ts";

/** File descriptors reserved for the process's own files and threads. */
const SPARE_FILES = 64;
const BACKLOG_SETTING = "/proc/sys/net/core/somaxconn";

/**
 * Binds a port briefly, so that a busy one is reported before the model loads. Gives the address that `host` resolves
 * to.
 */
export async function checkPort(host: string, port: number, flag: string): Promise<string> {
  const probe = createServer((socket) => socket.destroy());
  const { address } = await bind(probe, host, port, flag);
  await once(probe.close(), "close");
  return address;
}

export function isLoopback(address: string): boolean {
  return address === "::1" || /^(::ffff:)?127\./.test(address);
}

/** Warns of operating system limits that clients would reach before the server's own. */
export function hostWarnings(connections: number): string[] {
  const warnings: string[] = [];
  const files = openFileLimit();
  if (files < connections + SPARE_FILES) {
    warnings.push(
      `The open-file limit of ${files} allows about ${files - SPARE_FILES} connections, and the batch and queue hold ` +
        `${connections}. Raise it with "ulimit -n ${connections + SPARE_FILES}", or lower --max-queue.`,
    );
  }
  const backlog = existsSync(BACKLOG_SETTING) ? Number(readFileSync(BACKLOG_SETTING, "utf8")) : LIMITS.backlog;
  if (backlog < LIMITS.backlog) {
    warnings.push(
      `The system holds only ${backlog} new connections at once. Raise that with "sysctl -w net.core.somaxconn=${LIMITS.backlog}".`,
    );
  }
  return warnings;
}
