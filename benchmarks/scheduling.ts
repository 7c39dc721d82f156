import { MessageChannel, receiveMessageOnPort } from "node:worker_threads";
import { quantile } from "simple-statistics";
import type { Executor, Sample, Step } from "../src/engine/executor.ts";
import { samplingRule } from "../src/engine/settings.ts";
import { buildVocabulary } from "../src/engine/text/vocabulary.ts";
import { type Command, createHeartbeat, type LoopMessage } from "../src/engine/worker/messages.ts";
import { StepLoop } from "../src/engine/worker/step-loop.ts";
import { seededRandom } from "../src/random.ts";

const RUNNING = 256;
const WAITING = 10_000;
const VOCAB_SIZE = 49_152;
const WARM_UP_STEPS = 1000;
const MEASURED_STEPS = 4000;

/** Samples at random, and keeps the time that this takes so that it can be left out. */
class RandomExecutor implements Executor {
  lastMs = 0;
  lastBatch = 0;
  readonly #random = seededRandom(1);
  #samples: Sample[] = [];

  submit({ chunks }: Step): void {
    const began = performance.now();
    this.#samples = chunks
      .filter((chunk) => chunk.sample)
      .map(() => ({ kind: "token", tokenId: Math.floor(this.#random() * VOCAB_SIZE) }));
    this.lastBatch = chunks.length;
    this.lastMs = performance.now() - began;
  }

  collect(): Sample[] {
    return this.#samples;
  }

  close(): void {
    this.#samples = [];
  }
}

function* submissions(): Generator<Command, never> {
  const random = seededRandom(2);
  const rule = samplingRule({});
  for (let id = 0; ; id++) {
    const prompt = Int32Array.from({ length: 20 + random() * 200 }, () => random() * VOCAB_SIZE);
    const ending = { maxTokens: 50 + Math.floor(random() * 500), minTokens: 0, stopTokenIds: [0] };
    const text = { stop: ["\n\nUser:", "</answer>"], listenerMayStop: true, continuesText: true };
    yield { kind: "submit", submission: { id, prompt, rule, seed: id, prefixSalt: 0, ...ending, ...text } };
  }
}

/**
 * The engine thread's time for one step outside the executor: scheduling, stop checks, detokenizing and posting the report.
 * Requests end and are replaced throughout, and only steps with a full batch count.
 */
export function measureScheduling(): { medianMs: number; p99Ms: number } {
  const words = Array.from({ length: VOCAB_SIZE }, (_, id) => `Ġ${id.toString(36)}`);
  const { port1, port2 } = new MessageChannel();
  const executor = new RandomExecutor();
  const loop = new StepLoop(port1, executor, {
    scheduling: {
      backend: "cpu",
      maxBatchSize: RUNNING,
      sessionLen: 4096,
      blockSize: 32,
      blockCount: 24_000,
      prefixCacheTokens: 8192,
    },
    vocabulary: buildVocabulary(words, new Set([0]), { type: "ByteLevel" }),
    heartbeat: createHeartbeat(),
    overlap: false,
  });
  const source = submissions();
  const submit = (count: number) => loop.obey(Array.from({ length: count }, () => source.next().value));

  submit(RUNNING + WAITING);
  const times: number[] = [];
  for (let step = 0; times.length < MEASURED_STEPS; step++) {
    const began = performance.now();
    loop.step();
    const elapsed = performance.now() - began - executor.lastMs;
    if (step >= WARM_UP_STEPS && executor.lastBatch === RUNNING) times.push(elapsed);
    const message: LoopMessage | undefined = receiveMessageOnPort(port2)?.message;
    if (message?.kind === "report") submit(message.report.endings.length);
  }
  loop.obey([{ kind: "close" }]);
  return { medianMs: quantile(times, 0.5), p99Ms: quantile(times, 0.99) };
}

if (process.argv[1] === import.meta.filename) {
  const { medianMs, p99Ms } = measureScheduling();
  console.log(
    `Scheduling at ${RUNNING} running and ${WAITING} waiting: median ${medianMs.toFixed(3)} ms a step, p99 ${p99Ms.toFixed(3)} ms`,
  );
}
