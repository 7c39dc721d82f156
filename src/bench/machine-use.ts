import { availableParallelism, cpus } from "node:os";

/** CPU use, as shares of all the cores that this process may run on. */
export interface MachineUse {
  clientShare: number;
  busyShare: number;
}

/** The system counts time in ticks, and a shorter run is mostly the client's start. */
const SHORTEST_MS = 1000;

const idleMs = () => cpus().reduce((sum, { times }) => sum + times.idle, 0);

/** Starts measuring CPU use. The returned function gives the use since then. */
export function watchMachine(): () => MachineUse | undefined {
  const began = { ms: performance.now(), idleMs: idleMs(), used: process.cpuUsage() };
  return () => {
    const elapsedMs = performance.now() - began.ms;
    if (elapsedMs < SHORTEST_MS) return undefined;
    const { user, system } = process.cpuUsage(began.used);
    const coreMs = elapsedMs * availableParallelism();
    return {
      clientShare: (user + system) / 1000 / coreMs,
      busyShare: Math.max(0, 1 - (idleMs() - began.idleMs) / coreMs),
    };
  };
}
