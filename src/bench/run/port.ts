// Loopback ports for the servers that llmbench starts.
import { randomInt } from "node:crypto";
import { once } from "node:events";

import { createServer } from "node:net";

/** Below the ports that the kernel hands out, or some connection could take it before its server starts. */
const RANGE = [20_000, 32_768] as const;
const given = new Set<number>();

export async function isPortFree(port: number): Promise<boolean> {
  const probe = createServer().listen(port, "127.0.0.1");
  try {
    await once(probe, "listening");
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "EADDRINUSE") return false;
    throw error;
  }
  await once(probe.close(), "close");
  return true;
}

/** A port for a program that cannot be asked for any free one. */
export async function freePort(): Promise<number> {
  const port = randomInt(...RANGE);
  if (given.has(port) || !(await isPortFree(port))) return freePort();
  given.add(port);
  return port;
}
