// Preloaded into each thread of a server. On SIGUSR2 it prints the bytes that survive a full collection, in all threads.
import { on } from "node:events";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { BroadcastChannel, isMainThread } from "node:worker_threads";

setFlagsFromString("--expose-gc");
const collect = runInNewContext("gc");
const channel = new BroadcastChannel("live-memory");
channel.unref();

function liveBytes() {
  // Buffers are released by the collection after the one that finds them dead.
  collect();
  collect();
  const { heapUsed, external } = process.memoryUsage();
  return heapUsed + external;
}

if (isMainThread) {
  const workers = new Set();
  process.on("worker", (worker) => workers.add(worker.once("exit", () => workers.delete(worker))));
  process.on("SIGUSR2", async () => {
    const threads = [liveBytes()];
    channel.postMessage("measure");
    for await (const [{ data }] of on(channel, "message")) if (threads.push(data) > workers.size) break;
    console.log(threads.reduce((sum, bytes) => sum + bytes));
  });
} else {
  channel.onmessage = ({ data }) => data === "measure" && channel.postMessage(liveBytes());
}
