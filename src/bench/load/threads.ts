import { Worker } from "node:worker_threads";
import { messageOf } from "../../errors.ts";
import { packagePath } from "../../paths.ts";
import { checkAddressSpace } from "../../system-memory.ts";
import type { RunIdentity } from "../record.ts";
import { TO_SHARED_MS } from "../shared-clock.ts";
import { dropsIgnoreEos } from "../targets/apis/body.ts";
import type { Remote } from "../targets/remote.ts";
import { checkOutput } from "../targets/schema-check.ts";
import { redactor } from "../targets/secrets.ts";
import type { PlannedWorkload } from "../workload/plan.ts";
import type { BenchTokenizer } from "../workload/types.ts";
import type { RunHooks, Slice } from "./driver.ts";
import type { Activity, Ended, FromThread, ThreadSetup, ToThread } from "./messages.ts";
import { createStart, type LoadPlan } from "./plan.ts";
import { recountTokens } from "./recount.ts";

export interface ServerRun extends RunHooks, Pick<RunIdentity, "serverClockAheadMs"> {
  workload: PlannedWorkload;
  plan: LoadPlan;
  remote: Remote;
  threads: number;
  /** What the open-file limit leaves room for. Only a schedule with no limit can reach it. */
  mostConnections: number;
  /** Counts the outputs that the server does not, and checks the counts that their chunks do not confirm. */
  tokenizer?: BenchTokenizer | undefined;
  /** The first requests are ready. */
  onStart?(): void;
  onActivity?(activity: Activity): void;
}

/** How far ahead the start is set, so that every thread gets the message in time. */
const COUNTDOWN_MS = { run: 20, laterSlice: 2 };

/** A worker thread that sends requests. */
class LoadThread {
  activity: Activity = { inFlight: 0, chunks: 0 };
  readonly #worker: Worker;
  readonly #failed: Promise<never>;

  constructor(setup: ThreadSetup, onUpdate: (ended: Ended[]) => void) {
    this.#worker = new Worker(packagePath("dist/bench/load/thread.js"), { workerData: setup, execArgv: [] });
    this.#failed = new Promise((_, reject) => {
      this.#worker.on("error", (cause) => reject(new Error(`A sending thread failed: ${messageOf(cause)}`, { cause })));
    });
    this.#worker.on("message", (message: FromThread) => {
      if (message.kind !== "update") return;
      this.activity = message.activity;
      onUpdate(message.ended);
    });
  }

  tell(message: ToThread): void {
    this.#worker.postMessage(message);
  }

  reaches<Kind extends FromThread["kind"]>(kind: Kind) {
    const reached = new Promise<Extract<FromThread, { kind: Kind }>>((resolve) => {
      const listen = (message: Extract<FromThread, { kind: Kind }>) => {
        if (message.kind !== kind) return;
        this.#worker.off("message", listen);
        resolve(message);
      };
      this.#worker.on("message", listen);
    });
    return Promise.race([reached, this.#failed]);
  }

  end(): Promise<unknown> {
    return this.#worker.terminate();
  }
}

/**
 * One run against a server. Other threads do the sending and the timing, so that counting tokens, tallying, writing
 * files and drawing progress, which happen on this one, delay no byte.
 */
export async function runOnServer(options: ServerRun): Promise<RunIdentity> {
  checkAddressSpace();
  const { workload, plan, remote, threads: count, tokenizer, signal, serverClockAheadMs } = options;
  const redact = redactor(remote);
  let delivered = Promise.resolve();
  const onUpdate = (ended: Ended[]) => {
    const sum = (name: keyof Activity) => threads.reduce((total, { activity }) => total + activity[name], 0);
    options.onActivity?.({ inFlight: sum("inFlight"), chunks: sum("chunks") });
    const records = Promise.all(
      ended.map(async ({ record, recount, unchecked, sampled }) => {
        if (sampled) options.onSampled?.(sampled, record);
        if (unchecked) Object.assign(record, await checkOutput(unchecked));
        return recount && tokenizer ? recountTokens(record, recount, tokenizer) : record;
      }),
    );
    delivered = Promise.all([records, delivered]).then(([batch]) => {
      for (const record of batch) {
        if (record.outcome === "failed") record.error.message = redact(record.error.message);
        record.finishReason &&= redact(record.finishReason);
        record.unknownDelta &&= redact(record.unknownDelta);
        record.requestId &&= redact(record.requestId);
        options.onRecord(record);
      }
    });
  };
  const setup: Omit<ThreadSetup, "thread"> = {
    threads: count,
    workload: workload.plan,
    plan,
    remote,
    options: {
      keepText: workload.multiTurn || tokenizer !== undefined,
      inputSource: workload.exactLengths ? "tokenizer" : "workload",
      mostOpen: plan.concurrency === 0 ? Math.floor(options.mostConnections / count) : undefined,
      progress: new Float64Array(new SharedArrayBuffer(8)),
    },
    hasTokenizer: tokenizer !== undefined,
    next: new BigInt64Array(new SharedArrayBuffer(8)),
  };
  const threads = Array.from({ length: count }, (_, thread) => new LoadThread({ ...setup, thread }, onUpdate));
  const tellAll = (message: ToThread) => {
    for (const thread of threads) thread.tell(message);
  };
  const allReach = <Kind extends FromThread["kind"]>(kind: Kind) =>
    Promise.all(threads.map((thread) => thread.reaches(kind)));
  const stop = () => tellAll({ kind: "stop" });
  if (signal.aborted) stop();
  signal.addEventListener("abort", stop);

  async function send(slice: Slice, isFirst: boolean): Promise<RunIdentity> {
    Atomics.store(setup.next, 0, BigInt(slice.from));
    tellAll({ kind: "next", slice });
    const warmed = await allReach("warmed-up");
    if (isFirst) await options.onWarmedUp?.(warmed.reduce((sum, { failures }) => sum + failures, 0));
    tellAll({ kind: "prepare" });
    await allReach("ready");
    const { zeroMs, run: identity } = createStart(plan, workload, COUNTDOWN_MS[isFirst ? "run" : "laterSlice"]);
    const { stream, ignoreEos, stop: words, stopTokenIds, extraBody } = remote.generation;
    const expectsShortOutput = !ignoreEos || words.length + stopTokenIds.length > 0;
    const choices = Number.isInteger(extraBody.n) && Number(extraBody.n) > 1 ? Number(extraBody.n) : undefined;
    const droppedIgnoreEos = dropsIgnoreEos(remote) || undefined;
    const run = { ...identity, streamed: stream, choices, expectsShortOutput, droppedIgnoreEos, serverClockAheadMs };
    if (isFirst) options.onStart?.();
    tellAll({ kind: "start", run, sharedZeroMs: zeroMs + TO_SHARED_MS });
    await allReach("idle");
    await delivered;
    return run;
  }

  try {
    await allReach("idle");
    let first: RunIdentity | undefined;
    for await (const slice of options.slices ?? [{ from: 0, to: workload.count }]) {
      const run = await send(slice, first === undefined);
      first ??= run;
    }
    tellAll({ kind: "next", slice: undefined });
    await allReach("done");
    return first as RunIdentity;
  } finally {
    signal.removeEventListener("abort", stop);
    await Promise.all(threads.map((thread) => thread.end()));
  }
}
