import type { BlockPool, PoolShape } from "../cache/block-pool.ts";
import type { LinkedList } from "../cache/linked-list.ts";
import { allocateBeams, sharedBlocks } from "./beam-blocks.ts";
import { OutputForecast } from "./output-forecast.ts";
import { type Claim, peakDemand } from "./peak-demand.ts";
import { outputLength, type Request } from "./request.ts";
import type { StepBudget } from "./step-budget.ts";

/** Decides whether the pool has room for one more request, from now until it ends, and gives it its blocks. */
export class Admission {
  forecast = new OutputForecast();
  readonly #shape: PoolShape;
  readonly #pool: BlockPool;
  readonly #running: LinkedList<Request>;

  constructor(shape: PoolShape, pool: BlockPool, running: LinkedList<Request>) {
    this.#shape = shape;
    this.#pool = pool;
    this.#running = running;
  }

  /**
   * Gives the tokens that came from the prefix cache, or undefined if the request must wait.
   * Running answers to the same prompt must be planned to its end, since it may share their blocks.
   */
  tryAdmit(request: Request, budget: StepBudget): number | undefined {
    const { blockSize, blockCount } = this.#shape;
    const [first] = request.sequences;
    const match = first.matchPrefix();
    // Answers to one prompt stand in line together, and share it whatever the prefix cache keeps.
    const sibling = this.#running.last?.family === request.family ? this.#running.last : undefined;
    const siblingBlocks = sibling ? first.sharableBlocks(request.spec.prompt.length) : 0;
    const forks = sibling && siblingBlocks > match.blocks.length;
    request.borrowedBlocks = forks ? siblingBlocks : match.heldBlocks;

    const uncomputed = first.length - Math.max(siblingBlocks, match.blocks.length) * blockSize;
    if (this.#running.size > 0 && this.#peakWith(request, budget.extraSteps(uncomputed)) > blockCount) return undefined;

    // Hits are pinned first, or allocating could evict them.
    if (forks) first.borrow(sibling.sequences[0], request.spec.prompt.length);
    else first.adoptPrefix(match);
    allocateBeams(request);
    return match.blocks.length * blockSize;
  }

  /** The most blocks that would be held at once, from now on, if `candidate` started to answer after `delay` steps. */
  #peakWith(candidate: Request, delay: number): number {
    const claims: Claim[] = [];
    this.#claim(candidate, delay, claims);
    // Shared blocks that have outlived their first holder are in nobody's claim.
    let unclaimed = this.#pool.held;
    for (let request = this.#running.first; request; request = request.next) {
      unclaimed -= this.#claim(request, 0, claims);
    }
    return unclaimed + peakDemand(claims, this.#shape.blockSize);
  }

  /** Adds a claim for each of its seats, and gives the held blocks that they cover, less any that it sets aside. */
  #claim(request: Request, delay: number, claims: Claim[]): number {
    const { blockSize } = this.#shape;
    const { length } = request.sequences[0];
    const steps = delay + this.forecast.remaining(request, outputLength(request)) - 1;
    // There is no telling when a prompt that is being passed will end, so its room is set aside.
    const isPassed = request.state === "running" && request.sequences[0].uncomputed > 0;
    let covered = 0;
    for (let seat = 0; seat < request.seats; seat++) {
      const held = request.sequences[seat]?.blocks.length ?? 0;
      const borrowed =
        seat === 0
          ? request.borrowedBlocks
          : held > 0
            ? sharedBlocks(request, seat)
            : Math.floor(request.spec.prompt.length / blockSize);
      const tokens = length - borrowed * blockSize;
      if (isPassed) covered -= Math.ceil((tokens + steps) / blockSize);
      else claims.push({ tokens, steps });
      if (held > 0) covered += held - borrowed;
    }
    return covered;
  }
}
