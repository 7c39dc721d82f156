import { type MessagePort, parentPort, workerData } from "node:worker_threads";
import { collectGarbage } from "../../garbage.ts";
import { TO_SHARED_MS } from "../shared-clock.ts";
import { RemoteTarget } from "../targets/remote.ts";
import { workloadFrom } from "../workload/plan.ts";
import { Driver, type ThreadShare } from "./driver.ts";
import type { Ended, FromThread, ThreadSetup, ToThread } from "./messages.ts";
import { prepareRecount } from "./recount.ts";

const UPDATE_MS = 100;
/** A message holds at most this many timestamps, since copying more would keep the thread from its sockets. */
const MOST_TIMES_A_MESSAGE = 4096;
const TIMES_IN_A_RECORD = 32;
const SEND_SLICE_MS = 0.5;

const port = parentPort as MessagePort;
const { thread, threads, workload, plan, remote, options, hasTokenizer, next } = workerData as ThreadSetup;
const tell = (message: FromThread) => port.postMessage(message);

function answerTo<Kind extends ToThread["kind"]>(message: FromThread, kind: Kind) {
  tell(message);
  return new Promise<Extract<ToThread, { kind: Kind }>>((resolve) => {
    port.on("message", function listen(answer) {
      if (answer.kind !== kind) return;
      port.off("message", listen);
      resolve(answer);
    });
  });
}

const target = await RemoteTarget.open(remote, options);
const stop = new AbortController();
port.on("message", ({ kind }: ToThread) => kind === "stop" && stop.abort());

let ended: Ended[] = [];
let times = 0;
function postUpdate(): void {
  tell({ kind: "update", ended, activity: { inFlight: target.inFlight, chunks: target.chunks } });
  ended = [];
  times = 0;
}
const updates = setInterval(postUpdate, UPDATE_MS);

const whole = workloadFrom(workload);
let isFirstSlice = true;
const share: Omit<ThreadShare, "signal"> = {
  thread,
  threads,
  claim: () => Number(Atomics.add(next, 0, 1n)),
  sliceMs: SEND_SLICE_MS,
  async warmedUp(failures) {
    await answerTo({ kind: "warmed-up", failures }, "prepare");
  },
  async ready() {
    // Otherwise V8 would pause to promote every new connection just as the first tokens arrive.
    if (isFirstSlice) collectGarbage();
    const { run, sharedZeroMs } = await answerTo({ kind: "ready" }, "start");
    target.reset();
    return { run, zeroMs: sharedZeroMs - TO_SHARED_MS };
  },
  onRecord(record, reply) {
    const recount = hasTokenizer ? prepareRecount(record, reply) : undefined;
    ended.push({ record, recount, unchecked: reply.unchecked, sampled: reply.sampled });
    times += TIMES_IN_A_RECORD + record.chunksMs.length;
    if (times >= MOST_TIMES_A_MESSAGE) postUpdate();
  },
};
for (; ; isFirstSlice = false) {
  const { slice } = await answerTo({ kind: "idle" }, "next");
  if (!slice) break;
  // Each slice has its own signal, so that listeners do not pile up on the run's.
  const signal = AbortSignal.any([stop.signal]);
  const slicePlan = isFirstSlice ? plan : { ...plan, warmUp: 0 };
  await new Driver({ ...whole, count: slice.to }, target, slicePlan, { ...share, signal }).run();
  postUpdate();
}
clearInterval(updates);
await target.close();
tell({ kind: "done" });
