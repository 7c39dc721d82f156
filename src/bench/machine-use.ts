import { readFileSync } from "node:fs";
import { cpus } from "node:os";

/** CPU use, as shares of all the cores that this process may run on. A cgroup's CPU quota is not counted. */
export interface MachineUse {
  clientShare: number;
  busyShare: number;
}

/** Of the cores in this process's affinity mask. */
export interface IdleTime {
  cores: number;
  idleMs: number;
  /** The mask leaves some of the machine's cores out. */
  isPinned: boolean;
}

/** The system counts time in ticks, and a shorter run is mostly the client's start. */
const SHORTEST_MS = 1000;
/** /proc/stat counts in USER_HZ, which is 100. */
const TICK_MS = 10;
/** The server may be pinned elsewhere. A pinned client shares its cores only if other processes took this much of them. */
const LEAST_OTHERS_SHARE = 0.2;

/** Takes the text of /proc/stat and /proc/self/status. `os.cpus()` does not give the cores' numbers. */
export function parseIdleTime(stat: string, status: string): IdleTime {
  const mask = BigInt(`0x${/^Cpus_allowed:\s+(\S+)/m.exec(status)?.[1]?.replaceAll(",", "")}`);
  const all = [...stat.matchAll(/^cpu(\d+) \d+ \d+ \d+ (\d+)/gm)];
  const own = all.filter(([, core]) => (mask >> BigInt(core as string)) & 1n);
  const idleMs = own.reduce((sum, [, , ticks]) => sum + TICK_MS * Number(ticks), 0);
  return { cores: own.length, idleMs, isPinned: own.length < all.length };
}

function readIdleTime(): IdleTime {
  try {
    return parseIdleTime(readFileSync("/proc/stat", "utf8"), readFileSync("/proc/self/status", "utf8"));
  } catch {
    // Only Linux has these files, and a sandbox may hide them.
    const all = cpus();
    return { cores: all.length, idleMs: all.reduce((sum, { times }) => sum + times.idle, 0), isPinned: false };
  }
}

/** Starts measuring CPU use. The returned function gives the use since then, unless the client had cores of its own. */
export function watchMachine(read = readIdleTime): () => MachineUse | undefined {
  const began = { ms: performance.now(), used: process.cpuUsage(), ...read() };
  return () => {
    const elapsedMs = performance.now() - began.ms;
    const { cores, idleMs, isPinned } = read();
    if (elapsedMs < SHORTEST_MS || cores === 0 || cores !== began.cores) return undefined;
    const { user, system } = process.cpuUsage(began.used);
    const coreMs = elapsedMs * cores;
    const clientShare = (user + system) / 1000 / coreMs;
    const busyShare = Math.max(0, 1 - (idleMs - began.idleMs) / coreMs);
    return isPinned && busyShare - clientShare < LEAST_OTHERS_SHARE ? undefined : { clientShare, busyShare };
  };
}
