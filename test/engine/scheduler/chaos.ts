import type { Turn } from "../../../src/engine/scheduler/loops.ts";
import { seededRandom } from "../../../src/random.ts";
import { SIMULATED_VOCAB } from "./simulated-executor.ts";
import { promptOf, type SimulatedRequest, Simulation } from "./simulation.ts";

/** One run in which the seed picks the configuration, the arrivals and the faults. `Simulation` judges it. */
export function runChaos(seed: number, requestCount: number, turn: Turn): Simulation {
  const random = seededRandom(seed);
  const between = (low: number, high: number) => low + Math.floor(random() * (high - low + 1));
  const oneOf = <T>(choices: T[]) => choices[between(0, choices.length - 1)] as T;
  const simulation = new Simulation(
    {
      backend: oneOf(["cpu", "cuda"] as const),
      blockSize: oneOf([1, 4, 16]),
      blockCount: between(2, 64),
      prefixCacheTokens: oneOf([0, 32, 8192, 8192]),
      maxBatchSize: oneOf([1, 4, 256, 256]),
      sessionLen: between(16, 200),
      numTokensPerIter: oneOf([undefined, undefined, 1, 7, 40]),
      maxPrefillIters: oneOf([undefined, undefined, 1, 3]),
    },
    turn,
  );
  simulation.executor.brittle = oneOf([false, true]);
  const { blockSize, blockCount, sessionLen } = simulation.config;
  const capacity = Math.min(sessionLen, blockSize * blockCount);
  const meanGapMs = oneOf([1, 30, 300]);
  const cancelChance = oneOf([0, 0.02, 0.2]);
  const controlChance = oneOf([0, 0.15, 0.5]);
  const failureChance = oneOf([0, 0, 0.004]);

  /** Part of an earlier conversation, then perhaps the 0 that stands in for a token in flight. */
  function earlierTurn(): number[] {
    const answered = simulation.requests.filter(({ tokenIds }) => tokenIds.length > 0).slice(-8);
    if (answered.length === 0) return [];
    const { spec, tokenIds } = oneOf(answered);
    return [...spec.prompt, ...tokenIds.slice(0, oneOf([0, between(1, tokenIds.length)])), ...oneOf([[], [0]])];
  }

  function randomControls(): Partial<SimulatedRequest> {
    const width = between(2, 5);
    const beams = { beams: { width, lengthPenalty: oneOf([0, 1, 2]) }, choices: between(1, width) };
    const span = (start: number): [number, number] => [start, start + between(1, 3)];
    return {
      ...oneOf([beams, beams, { choices: between(2, 6) }, {}]),
      badSpans: oneOf([undefined, undefined, [span(between(0, 2)), span(between(0, 20))]]),
    };
  }

  function randomRequest(): SimulatedRequest {
    const shared = random() < 0.2 ? earlierTurn() : promptOf(between(0, 2), between(0, capacity / oneOf([1, 4, 4])));
    const own = promptOf(between(3, 1e6), between(shared.length > 0 ? 0 : 1, 6));
    const maxTokens = oneOf([Infinity, between(1, 8), between(1, capacity)]);
    return {
      prompt: [...shared, ...own],
      maxTokens,
      minTokens: oneOf([0, 0, Math.min(maxTokens, between(1, 20))]),
      stopTokenIds: oneOf([[], Array.from({ length: 100 }, () => between(0, SIMULATED_VOCAB - 1))]),
      // Mostly short, so that the occasional long answer comes as a surprise.
      stopsAt: oneOf([undefined, between(1, 4), between(1, 4), between(1, capacity)]),
      ...(random() < controlChance && randomControls()),
    };
  }

  let nextArrivalMs = 0;
  function disturb(): void {
    while (simulation.requests.length < requestCount && nextArrivalMs <= simulation.executor.elapsedMs) {
      simulation.add(randomRequest());
      nextArrivalMs -= meanGapMs * Math.log(1 - random());
    }
    if (random() < cancelChance && simulation.open.size > 0) {
      // The oldest are the ones that run; any request at all may have ended already.
      simulation.cancel(oneOf(oneOf([[...simulation.open].slice(0, 4), simulation.requests])));
    }
    if (random() < failureChance) simulation.executor.failNextStep = oneOf(["submit", "collect"] as const);
  }

  while (simulation.requests.length < requestCount || !simulation.scheduler.drained) {
    if (simulation.scheduler.drained)
      simulation.executor.elapsedMs = Math.max(simulation.executor.elapsedMs, nextArrivalMs);
    disturb();
    if (!simulation.scheduler.drained) simulation.step(disturb);
  }
  simulation.drain();
  return simulation;
}
