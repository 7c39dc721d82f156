import { DraftModel } from "../../../src/engine/speculation/draft-model.ts";
import { DraftPolicy } from "../../../src/engine/speculation/draft-policy.ts";
import type { Costs, Draft, Proposer } from "../../../src/engine/speculation/proposer.ts";
import { seededRandom } from "../../../src/random.ts";
import { SIMULATED_VOCAB, SimulatedExecutor } from "./simulated-executor.ts";
import type { Simulation } from "./simulation.ts";

/** Knows each request's output, and gets each token right by the given chance. It claims `claimed` for all. */
export class OracleProposer implements Proposer {
  readonly #simulation: Simulation;
  readonly #chance: number;
  readonly #claimed: number;
  readonly #random = seededRandom(1);

  constructor(simulation: Simulation, chance: number, claimed = chance) {
    this.#simulation = simulation;
    this.#chance = chance;
    this.#claimed = claimed;
  }

  catchUp(drafts: readonly Draft[]): readonly Draft[] {
    return drafts;
  }

  propose(drafts: readonly Draft[]): void {
    for (const draft of drafts) {
      const { tokenIds } = this.#simulation.requests[draft.spec.id].expected;
      for (let at = draft.context.length - draft.spec.prompt.length; ; at++) {
        const isRight = this.#random() < this.#chance && at < tokenIds.length;
        if (!draft.add(isRight ? tokenIds[at] : Math.floor(this.#random() * SIMULATED_VOCAB), this.#claimed)) break;
      }
    }
  }

  release(): void {}
}

/** Takes every draft, whatever it costs, in this share of the steps. The other steps may overlap. */
export class EagerPolicy extends DraftPolicy {
  readonly #share: number;
  readonly #random = seededRandom(2);

  constructor(share = 1) {
    super();
    this.#share = share;
  }

  override get isActive(): boolean {
    return this.#random() < this.#share;
  }

  override get fixedMs(): number {
    return 0;
  }

  override estimateCosts(): Costs {
    return { stepMs: 1, tokenMs: 1e9, rowMs: 0 };
  }

  override findTokenLimit(): number {
    return Infinity;
  }

  override findCatchUpMs(): number {
    return Infinity;
  }
}

/**
 * The real proposer, on a second executor of the same model. That checks the draft model's own cache and state.
 * Its steps take `costRatio` of the target's time.
 */
export function createDraftModel(simulation: Simulation, config: Partial<ConstructorParameters<typeof DraftModel>[1]>) {
  const full = {
    blockSize: simulation.config.blockSize,
    blockCount: 4096,
    prefixCacheTokens: 0,
    groupCount: 1,
    vocabSize: SIMULATED_VOCAB,
    maxPositions: simulation.config.sessionLen,
    maxSequences: 16,
    isRecurrent: false,
    maxLag: 17,
    catchUpTokens: 256,
    costRatio: 0.2,
    ...config,
  };
  const executor = new SimulatedExecutor({
    ...simulation.config,
    ...full,
    cacheGroups: Array(full.groupCount).fill({ window: null }),
    stateSlots: full.isRecurrent ? 2 * full.maxSequences : undefined,
  });
  executor.costs = {
    hostMs: () => 0,
    deviceMs(chunks) {
      const ms = full.costRatio * simulation.executor.costs.deviceMs(chunks);
      simulation.executor.elapsedMs += ms;
      return ms;
    },
  };
  return { executor, proposer: new DraftModel(executor, full, () => simulation.executor.elapsedMs) };
}
