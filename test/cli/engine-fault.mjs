// Preloaded into a command. On SIGUSR2 the engine's thread dies or falls silent, as ENGINE_FAULT says.
import { isMainThread, Worker } from "node:worker_threads";

if (isMainThread) {
  let engineThread;
  let ticksAtOnce = 1;
  // It may start before or after the tokenizer's, so it is known by the order that only it gets.
  const { postMessage } = Worker.prototype;
  Worker.prototype.postMessage = function (message, ...rest) {
    if (message?.kind === "run") engineThread = this;
    return postMessage.call(this, message, ...rest);
  };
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
