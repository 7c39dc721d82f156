// Preloaded into a command. On SIGUSR2 the engine's thread dies or falls silent, as ENGINE_FAULT says.
import { isMainThread } from "node:worker_threads";

if (isMainThread) {
  let engineThread;
  let ticksAtOnce = 1;
  // It is the last to start.
  process.on("worker", (worker) => {
    engineThread = worker;
  });
  const { setInterval } = globalThis;
  globalThis.setInterval = (tick, ms) => setInterval(() => Array.from({ length: ticksAtOnce }, tick), ms);

  process.on("SIGUSR2", () => {
    if (process.env.ENGINE_FAULT === "die") return engineThread.terminate();
    engineThread.removeAllListeners("message");
    Atomics.load = () => 0;
    // The watchdog's minute passes in a second.
    ticksAtOnce = 100;
  });
}
