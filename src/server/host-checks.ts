import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { openFileLimit } from "../open-file-limit.ts";
import { LIMITS } from "./limits.ts";
import { listen } from "./listener.ts";

/** For the process's own files and threads. */
const SPARE_FILES = 64;
const BACKLOG_SETTING = "/proc/sys/net/core/somaxconn";

/** Tries a port, so that a busy one is reported before a model is loaded. Gives the address that `host` stands for. */
export async function checkPort(host: string, port: number, flag: string): Promise<string> {
  const probe = createServer((socket) => socket.destroy());
  const { address } = await listen(probe, host, port, flag);
  await once(probe.close(), "close");
  return address;
}

export function isLoopback(address: string): boolean {
  return address === "::1" || /^(::ffff:)?127\./.test(address);
}

/** The system's limits that would turn clients away before the server's own do. */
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
