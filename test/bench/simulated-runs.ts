import type { RequestRecord, RunIdentity } from "../../src/bench/record.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { seededRandom } from "../../src/random.ts";
import { record } from "./support.ts";

export interface Load {
  count: number;
  /** Clients in a closed loop, unless there is a rate. */
  concurrency?: number;
  staggerMs?: number;
  perS?: number;
  /** Requests arrive this many at a time. */
  burst?: number;
  input: number;
  output: number;
  /** The standard deviation of the lengths' logarithm. */
  spread?: number;
  streamed?: boolean;
  tokensPerChunk?: number;
}

/** A server that batches continuously. */
export interface Batcher {
  stepMs: number;
  msPerToken: number;
  /** Prompt tokens a step. */
  budget: number;
  /** Streams wait while prompts are read. */
  promptsFirst?: boolean;
  slots?: number;
  stall?: { atMs: number; forMs: number };
  /** Every this many steps, the youngest stream sits out for `forMs`. */
  preempt?: { every: number; forMs: number };
}

/** A server with room for everyone, whose wait for a first token is a matter of chance. */
export interface Roomy {
  ttftMs: number;
  ttftSpread: number;
  gapMs: number;
}

interface Pending {
  index: number;
  sentMs: number;
  input: number;
  output: number;
  unread: number;
  tokensMs: number[];
  resumesMs: number;
}

export function draws(seed: number) {
  const random = seededRandom(seed);
  const normal = () => Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
  return {
    random,
    around: (median: number, spread = 0) => median * Math.exp(spread * normal()),
    pick: <T>(...choices: T[]) => choices[Math.floor(random() * choices.length)] as T,
  };
}

/** The clients' side: `waiting` holds the requests sent or due, earliest first. */
function clients(load: Load, seed: number) {
  const { random, around } = draws(seed);
  const { count, concurrency = 0, perS, burst = 1, staggerMs = 0, streamed = true, tokensPerChunk = 1 } = load;
  const pattern = perS ? ({ kind: "rate", perS, burstiness: 1 } as const) : record().run.load;
  const run: RunIdentity = { ...record().run, planned: count, concurrency, load: pattern, streamed };
  const waiting: Pending[] = [];
  const records: RequestRecord[] = [];
  let sent = 0;
  function send(sentMs: number) {
    const length = (median: number) => Math.ceil(Math.min(8 * median, around(median, load.spread)));
    const [input, output] = [length(load.input), length(load.output)];
    const request = { index: sent++, sentMs, input, output, unread: input, tokensMs: [], resumesMs: 0 };
    waiting.splice(waiting.findLastIndex((other) => other.sentMs <= sentMs) + 1, 0, request);
  }
  for (let dueMs = 0; sent < (perS ? count : Math.min(count, concurrency)); ) {
    if (perS && sent % burst === 0) dueMs -= (Math.log(1 - random()) * 1000 * burst) / perS;
    send(perS ? dueMs : sent * 0.02 + random() * staggerMs);
  }
  function finish({ index, sentMs, input, output, tokensMs }: Pending) {
    const endMs = tokensMs.at(-1) as number;
    const chunksMs = tokensMs.filter((_, at) => (streamed && (at + 1) % tokensPerChunk === 0) || at + 1 === output);
    const tokens = { inputTokens: input, askedTokens: output, outputTokens: output, tokenSource: "usage" } as const;
    records.push(record({ run, index, dueMs: sentMs, sentMs, endMs, chunksMs, ...tokens }));
    if (sent < count) send(endMs + 0.1);
  }
  return { waiting, records, finish };
}

export function runOnBatcher(load: Load, server: Batcher, seed = 0): RequestRecord[] {
  const { waiting, records, finish } = clients(load, seed);
  const { around, random } = draws(seed + 1);
  const { slots = Number.POSITIVE_INFINITY, preempt } = server;
  let { stall } = server;
  let running: Pending[] = [];
  for (let now = 0, step = 1; waiting.length + running.length > 0; step++) {
    if (running.length === 0) now = Math.max(now, (waiting[0] as Pending).sentMs);
    while (running.length < slots && waiting[0] && waiting[0].sentMs <= now) running.push(waiting.shift() as Pending);
    const decoding = running.filter(({ unread, resumesMs }) => unread === 0 && resumesMs <= now);
    if (preempt && step % preempt.every === 0 && decoding.length > 1)
      (decoding.pop() as Pending).resumesMs = now + preempt.forMs;
    const served = server.promptsFirst && running.some(({ unread }) => unread > 0) ? [] : decoding;
    let tokens = served.length;
    let left = server.budget;
    for (const request of running.filter(({ unread }) => unread > 0)) {
      const read = Math.min(left, request.unread);
      [left, tokens, request.unread] = [left - read, tokens + read, request.unread - read];
      if (request.unread === 0) served.push(request);
    }
    now += around(server.stepMs + server.msPerToken * tokens, 0.1);
    if (stall && now > stall.atMs && decoding.some(({ tokensMs }) => tokensMs.length > 1))
      [now, stall] = [now + stall.forMs, undefined];
    for (const request of served) request.tokensMs.push(now + 0.5 * random());
    for (const request of served) if (request.tokensMs.length === request.output) finish(request);
    running = running.filter(({ tokensMs, output }) => tokensMs.length < output);
  }
  return records;
}

export function runOnRoomy(load: Load, server: Roomy, seed = 0): RequestRecord[] {
  const { waiting, records, finish } = clients(load, seed);
  const { around } = draws(seed + 1);
  for (let request = waiting.shift(); request; request = waiting.shift()) {
    let now = request.sentMs + around(server.ttftMs, server.ttftSpread);
    for (let token = 0; token < request.output; token++, now += around(server.gapMs, 0.2)) request.tokensMs.push(now);
    finish(request);
  }
  return records;
}

const GPU = { stepMs: 12, msPerToken: 0.05, budget: 8192 };
const CPU = { stepMs: 25, msPerToken: 3, budget: 256 };
export const BATCHERS = { GPU, CPU };

/** A seeded load of any pattern, on a server with nothing wrong. */
function healthyRun(seed: number) {
  const { pick } = draws(seed + 2);
  const concurrency = pick(1, 2, 4, 8, 26, 64);
  const closed = { concurrency, count: concurrency * pick(1, 2, 5), staggerMs: pick(0, 0, 10 * concurrency) };
  const open = { perS: pick(0.1, 1, 5, 30), burst: pick(1, 1, 10), count: pick(1, 20, 120) };
  const load: Load = {
    ...pick<typeof closed | typeof open>(closed, closed, open),
    input: pick(20, 128, 1000, 4000),
    output: pick(1, 16, 64, 200),
    spread: pick(0, 0.3, 1),
    streamed: pick(true, true, true, false),
  };
  // A chunk that holds a whole answer is buffering.
  if (load.output >= 64) load.tokensPerChunk = pick(1, 1, 4);
  if (pick(true, false, false)) {
    const server = { ttftMs: pick(50, 500, 5000), ttftSpread: pick(0.01, 0.3, 1), gapMs: pick(2, 10, 50, 700) };
    return { load, server, records: runOnRoomy(load, server, seed) };
  }
  const server = pick<Batcher>(GPU, { ...GPU, promptsFirst: true }, CPU, { ...CPU, budget: 2048 });
  return { load, server, records: runOnBatcher(load, server, seed) };
}

/** The findings of the healthy runs with these seeds, but for `few-samples`, which is true of many. */
export function falseAlarms(fromSeed: number, toSeed: number) {
  return Array.from({ length: toSeed - fromSeed }, (_, at) => fromSeed + at).flatMap((seed) => {
    const { records, ...setup } = healthyRun(seed);
    const { findings } = buildReport(records, { maxErrorRate: 0 });
    return findings.filter(({ code }) => code !== "few-samples").map((finding) => ({ seed, ...setup, ...finding }));
  });
}
