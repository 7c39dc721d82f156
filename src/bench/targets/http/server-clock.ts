import { setTimeout as sleep } from "node:timers/promises";
import type { RunIdentity } from "../../record.ts";
import type { Remote } from "../remote.ts";
import { createProbe } from "./probe.ts";

const ASK_EVERY_MS = 50;
const WAIT_MS = 1200;

/**
 * Bounds on how far the server's clock is ahead of this one. A Date header keeps whole seconds, so it is asked for until
 * it changes. Undefined where there is none, or where its values contradict each other, as replicas' may.
 */
export async function serverClockAhead({ server, endpoint }: Remote): Promise<RunIdentity["serverClockAheadMs"]> {
  if (!server.url.startsWith("http")) return undefined;
  const probe = createProbe(endpoint, WAIT_MS);
  const untilMs = performance.now() + WAIT_MS;
  const seen = new Set<number>();
  let [min, max] = [Number.NEGATIVE_INFINITY, Number.POSITIVE_INFINITY];
  while (seen.size < 2 && performance.now() < untilMs) {
    const askedMs = Date.now();
    const dateMs = Date.parse((await probe(server.url).catch(() => undefined))?.date ?? "");
    if (Number.isNaN(dateMs)) break;
    min = Math.max(min, dateMs - Date.now() - 1);
    max = Math.min(max, dateMs + 1000 - askedMs);
    if (seen.add(dateMs).size < 2) await sleep(ASK_EVERY_MS);
  }
  return seen.size > 0 && min <= max ? { min, max } : undefined;
}
