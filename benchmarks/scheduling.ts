import { MessageChannel, receiveMessageOnPort } from "node:worker_threads";
import { quantile } from "simple-statistics";
import type { Executor, Sample, Step } from "../src/engine/executor.ts";
import { decodeSamples, type ResultLayout, StepEncoder } from "../src/engine/native/step-codec.ts";
import { toSamplingParams } from "../src/engine/settings.ts";
import { buildVocabulary } from "../src/engine/text/vocabulary.ts";
import { type Command, createHeartbeat, type LoopMessage } from "../src/engine/worker/messages.ts";
import { StepLoop } from "../src/engine/worker/step-loop.ts";
import { seededRandom } from "../src/random.ts";

const WAITING = 10_000;
const VOCAB_SIZE = 49_152;
const BLOCK_SIZE = 32;

interface Load {
  backend: "cpu" | "cuda";
  overlap: boolean;
  running: number;
  /** How long the pretended device takes over each step. */
  deviceMs: number;
  steps: number;
}

const CPU_LOAD: Load = { backend: "cpu", overlap: false, running: 256, deviceMs: 0, steps: 4000 };
const GPU_LOAD: Load = { backend: "cuda", overlap: true, running: 1000, deviceMs: 15, steps: 600 };

/** Encodes and decodes as the native executor does, around a device that is only a timer and samples at random. */
class TimedExecutor implements Executor {
  busyMs = 0;
  /** Spent waiting for the device, or standing in for it. */
  pretendedMs = 0;
  lastBatch = 0;
  readonly #deviceMs: number;
  readonly #random = seededRandom(1);
  readonly #encoder = new StepEncoder({ blockSize: BLOCK_SIZE, vocabSize: VOCAB_SIZE, hiddenSize: 4096 });
  readonly #uncollected: { layout: ResultLayout; doneAt: number }[] = [];
  readonly #sleeper = new Int32Array(new SharedArrayBuffer(4));

  constructor(deviceMs: number) {
    this.#deviceMs = deviceMs;
  }

  submit(step: Step): void {
    const { results: layout } = this.#encoder.encode(step);
    const startsAt = Math.max(performance.now(), this.#uncollected.at(-1)?.doneAt ?? 0);
    this.#uncollected.push({ layout, doneAt: startsAt + this.#deviceMs });
    this.lastBatch = step.chunks.length;
  }

  sample(): void {}

  collect(): Sample[] {
    const began = performance.now();
    const { layout, doneAt } = this.#uncollected.shift() as { layout: ResultLayout; doneAt: number };
    const results = new Int32Array(2 * layout.length).map(() => this.#random() * VOCAB_SIZE);
    Atomics.wait(this.#sleeper, 0, 0, doneAt - performance.now());
    this.busyMs += this.#deviceMs;
    this.pretendedMs += performance.now() - began;
    return decodeSamples(results, layout);
  }

  close(): void {
    this.#uncollected.length = 0;
  }
}

function* submissions(): Generator<Command, never> {
  const random = seededRandom(2);
  const params = toSamplingParams({});
  for (let id = 0; ; id++) {
    const prompt = Int32Array.from({ length: 20 + random() * 200 }, () => random() * VOCAB_SIZE);
    const ending = { maxTokens: 50 + Math.floor(random() * 500), minTokens: 0, stopTokenIds: [0] };
    const text = { stop: ["\n\nUser:", "</answer>"], hasStopStrings: true, continuesText: true };
    yield { kind: "add", request: { id, prompt, params, seed: id, prefixSalt: 0, ...ending, ...text } };
  }
}

/**
 * The engine thread's own time for one step: scheduling, encoding, stop checks, detokenizing and posting the report.
 * Requests end and are replaced throughout. Only steps with a full batch count towards the quantiles, and all towards the rest.
 */
export function measureScheduling({ backend, overlap, running, deviceMs, steps }: Load = CPU_LOAD) {
  const words = Array.from({ length: VOCAB_SIZE }, (_, id) => `Ġ${id.toString(36)}`);
  const { port1, port2 } = new MessageChannel();
  const executor = new TimedExecutor(deviceMs);
  const pool = { blockSize: BLOCK_SIZE, blockCount: 24_000, prefixCacheTokens: 8192 };
  const loop = new StepLoop(port1, executor, {
    scheduling: { backend, maxBatchSize: running, sessionLen: 4096, ...pool },
    vocabulary: buildVocabulary(words, new Set([0]), { type: "ByteLevel" }),
    heartbeat: createHeartbeat(),
    overlap,
  });
  const source = submissions();
  const submit = (count: number) => loop.handleCommands(Array.from({ length: count }, () => source.next().value));

  submit(running + WAITING);
  const times: number[] = [];
  let worstMs = 0;
  const start = performance.now();
  for (let step = 0; times.length < steps; step++) {
    const began = performance.now() - executor.pretendedMs;
    loop.step();
    const elapsed = performance.now() - executor.pretendedMs - began;
    worstMs = Math.max(worstMs, elapsed);
    if (step >= steps / 4 && executor.lastBatch === running) times.push(elapsed);
    const message: LoopMessage | undefined = receiveMessageOnPort(port2)?.message;
    if (message?.kind === "report") submit(message.report.finished.length);
  }
  const busyShare = executor.busyMs / (performance.now() - start);
  loop.handleCommands([{ kind: "close" }]);
  return { medianMs: quantile(times, 0.5), p99Ms: quantile(times, 0.99), worstMs, busyShare };
}

if (process.argv[1] === import.meta.filename) {
  for (const load of [CPU_LOAD, { ...GPU_LOAD, overlap: false }, GPU_LOAD]) {
    const { medianMs, p99Ms, worstMs, busyShare } = measureScheduling(load);
    const busy = load.deviceMs > 0 ? `; a ${load.deviceMs} ms timer is busy ${(100 * busyShare).toFixed(1)}%` : "";
    console.log(
      `${load.overlap ? "Overlapped" : "Plain"} loop, ${load.running} running and ${WAITING} waiting: ` +
        `median ${medianMs.toFixed(3)} ms a step, p99 ${p99Ms.toFixed(3)} ms, worst ${worstMs.toFixed(1)} ms${busy}`,
    );
  }
}
