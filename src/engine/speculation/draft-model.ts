import { uniformAt } from "../../random.ts";
import { BlockPool, type PoolShape } from "../cache/block-pool.ts";
import { layOutGroups } from "../cache/block-table.ts";
import { type Chunk, type Executor, NO_STATE, type SamplingParams } from "../executor.ts";
import { ImageSpans } from "../scheduler/image-spans.ts";
import { Sequence, type SequenceContext } from "../scheduler/sequence.ts";
import type { Context, Costs, Draft, Proposer } from "./proposer.ts";

export interface DraftModelConfig extends PoolShape {
  groupCount: number;
  vocabSize: number;
  /** Longer sequences get no drafts. */
  maxPositions: number;
  /** How many sequences it drafts for at once. With recurrent layers, each takes two state slots. */
  maxSequences: number;
  isRecurrent: boolean;
  /** The most tokens that a sequence may be behind and still draft without a prefill. One step adds no more. */
  maxLag: number;
  /** The most tokens that it catches up on in one step. */
  catchUpTokens: number;
  /** The first guess at the time of its step, as a share of the target's. */
  costRatio: number;
}

/** The weight of the latest value in an exponential moving average. */
const EMA_WEIGHT = 0.1;
const INITIAL_ACCEPTANCE_RATE = 0.7;
/**
 * An estimate that stops drafting would never be corrected. So in each step without a draft pass, or without a prefill,
 * the estimates move this far toward values at which the model runs again.
 */
const IDLE_DECAY = { draft: 0.003, prefill: 0.0003 };

/** The draft model's copy of a sequence. Only verified tokens count as computed, so nothing is ever rolled back. */
interface DraftSequence {
  sequence: Sequence;
  params: SamplingParams;
  /** Below `maxSequences`, from when it first runs. The sequence's state slots are twice this, and the next. */
  batchSlot?: number | undefined;
}

/** Drafts with a smaller model that has the same vocabulary. It has its own KV cache, and runs only when that pays. */
export class DraftModel implements Proposer {
  readonly #executor: Executor;
  readonly #config: DraftModelConfig;
  readonly #now: () => number;
  readonly #cache: SequenceContext;
  readonly #sequences = new Map<Context, DraftSequence>();
  readonly #freeBatchSlots: number[];
  #costRatio: number;
  /** The mean chance of its tokens, which stands in for that of a token that has yet to be drafted. */
  #acceptanceRate = INITIAL_ACCEPTANCE_RATE;
  #catchUpMsPerToken = 0;

  constructor(executor: Executor, config: DraftModelConfig, now: () => number) {
    const { blockSize, groupCount, maxSequences } = config;
    // Sliding-window layers keep all of their blocks, so a sequence can catch up from wherever it is.
    const groups = layOutGroups({ blockSize, cacheGroups: Array(groupCount).fill({ window: null }) });
    const pool = new BlockPool(config, groups);
    const longRopeAfter = Number.POSITIVE_INFINITY;
    this.#cache = { pool, states: undefined, groups, blockSize, hasSlidingWindow: false, longRopeAfter };
    this.#executor = executor;
    this.#config = config;
    this.#now = now;
    this.#freeBatchSlots = Array.from({ length: maxSequences }, (_, index) => maxSequences - 1 - index);
    this.#costRatio = config.costRatio;
  }

  catchUp(drafts: readonly Draft[], costs: Costs): readonly Draft[] {
    const { maxPositions, maxSequences, maxLag, catchUpTokens, costRatio } = this.#config;
    if (!this.#isPassWorthwhile(drafts.slice(0, maxSequences), costs)) {
      this.#acceptanceRate += IDLE_DECAY.draft * (1 - this.#acceptanceRate);
      this.#costRatio += IDLE_DECAY.draft * Math.min(costRatio - this.#costRatio, 0);
      return [];
    }
    const chunks: Chunk[] = [];
    let tokens = 0;
    const ready = drafts.filter((draft) => {
      if (draft.context.length >= maxPositions) return false;
      const own = this.#syncSequence(draft);
      const lag = own.sequence.uncomputed;
      if (lag <= maxLag) return this.#allocate(own);
      const length = Math.min(lag - 1, catchUpTokens - tokens);
      if (length === 0 || lag * this.#catchUpMsPerToken > draft.maxCatchUpMs || !this.#allocate(own)) return false;
      chunks.push(this.#createVerifiedChunk(draft, own, length));
      tokens += length;
      return lag - length <= maxLag;
    });
    if (tokens === 0) {
      this.#catchUpMsPerToken *= 1 - IDLE_DECAY.prefill;
      return ready;
    }
    const { ms } = this.#run(chunks);
    // A short chunk spends its time on reading the weights, which says little about a long one.
    const weight = this.#catchUpMsPerToken === 0 ? 1 : tokens / (2 * catchUpTokens);
    const msPerToken = Math.min(ms / tokens, 2 * this.#catchUpMsPerToken || Number.POSITIVE_INFINITY);
    this.#catchUpMsPerToken += weight * (msPerToken - this.#catchUpMsPerToken);
    return ready;
  }

  /** Each pass drafts one more token for every sequence, for as long as those are expected to pay for the pass. */
  propose(drafts: readonly Draft[], costs: Costs): void {
    for (let active = drafts; this.#isPassWorthwhile(active, costs); ) {
      const { samples, ms } = this.#run(active.map((draft) => this.#createDraftChunk(draft)));
      this.#costRatio += EMA_WEIGHT * (Math.min(ms / costs.stepMs, 2 * this.#costRatio) - this.#costRatio);
      const weight = EMA_WEIGHT / Math.max(active.length, 4);
      active = active.filter((draft, index) => {
        const sample = samples[index];
        if (sample?.kind !== "token") return false;
        const before = draft.chance;
        const wantsMore = draft.add(sample.tokenId, Math.exp(sample.logprobs?.chosen ?? 0));
        this.#acceptanceRate += weight * (draft.chance / before - this.#acceptanceRate);
        return wantsMore && this.#estimateGainMs(draft, costs) >= 0 && this.#extend(draft);
      });
    }
    for (const { context } of drafts) this.#sequences.get(context)?.sequence.dropDraft();
  }

  release(context: Context): void {
    const own = this.#sequences.get(context);
    this.#sequences.delete(context);
    own?.sequence.releaseBlocks();
    if (own?.batchSlot !== undefined) this.#freeBatchSlots.push(own.batchSlot);
  }

  reset(): void {
    this.#cache.pool.evictAll();
    this.#acceptanceRate = INITIAL_ACCEPTANCE_RATE;
  }

  /** What one more draft token is expected to save, less the cost of verifying it. */
  #estimateGainMs({ chance }: Draft, { tokenMs, rowMs }: Costs): number {
    return chance * this.#acceptanceRate * tokenMs - rowMs;
  }

  #isPassWorthwhile(drafts: readonly Draft[], costs: Costs): boolean {
    const gainMs = drafts.reduce((sum, draft) => sum + this.#estimateGainMs(draft, costs), 0);
    return drafts.length > 0 && gainMs >= this.#costRatio * costs.stepMs;
  }

  /** Creates its copy of the target's sequence, or appends the tokens that have been verified since. */
  #syncSequence({ context, spec }: Draft): DraftSequence {
    const { vocabSize } = this.#config;
    // The target's vocabulary may be padded further, and its prompt may have embeddings.
    const toKnown = (tokenId: number) => (tokenId < vocabSize ? tokenId : 0);
    let own = this.#sequences.get(context);
    if (!own) {
      const tokens = context.tokens.subarray(0, context.length).map(toKnown);
      const sequence = new Sequence(tokens, spec.prefixSalt, this.#cache, ImageSpans.of(undefined, this.#cache));
      sequence.startFromPrefixHit(sequence.findPrefixHit(tokens.length).prefixes, tokens.length);
      const { tokenIds, values } = spec.params.logitBias;
      const isKnown = (_: number, at: number) => (tokenIds[at] as number) < vocabSize;
      const logitBias = { tokenIds: tokenIds.filter(isKnown), values: values.filter(isKnown) };
      own = { sequence, params: { ...spec.params, logitBias, logprobs: 0 } };
      this.#sequences.set(context, own);
    }
    const { sequence } = own;
    while (sequence.length < context.length) sequence.acceptToken(toKnown(context.tokens[sequence.length] as number));
    return own;
  }

  /** Returns false if there is no room for the sequence. It then decodes without drafts until there is. */
  #allocate(own: DraftSequence): boolean {
    if (own.sequence.countMissingBlocks(0) > this.#cache.pool.available) return false;
    own.batchSlot ??= this.#freeBatchSlots.pop();
    if (own.batchSlot === undefined) return false;
    own.sequence.allocateBlocks(0, []);
    return true;
  }

  /** Makes room for running the draft's last token, or returns false. */
  #extend({ context, tokenIds }: Draft): boolean {
    const { sequence } = this.#sequences.get(context) as DraftSequence;
    const { length } = tokenIds;
    if (context.length + length > this.#config.maxPositions || sequence.fitDraft(length) < length) return false;
    sequence.setDraft(tokenIds);
    return true;
  }

  /** The chunk for the next `length` verified tokens, which then count as computed. */
  #createVerifiedChunk({ spec }: Draft, { sequence, batchSlot = 0 }: DraftSequence, length: number): Chunk {
    const { tokens, computed: start, blockTables } = sequence;
    sequence.advance(length);
    const state = { read: start === 0 ? NO_STATE : 2 * batchSlot, write: 2 * batchSlot };
    const promptLength = spec.prompt.length;
    return { tokens, start, length, blockTables, promptLength, state: this.#config.isRecurrent ? state : undefined };
  }

  /** The chunk that drafts the next token. Draft tokens change the second state slot, and leave the first as it was. */
  #createDraftChunk(draft: Draft): Chunk {
    const { context, spec, tokenIds } = draft;
    const own = this.#sequences.get(context) as DraftSequence;
    const chunk = this.#createVerifiedChunk(draft, own, own.sequence.uncomputed);
    if (tokenIds.length > 0) {
      chunk.start += tokenIds.length - 1;
      chunk.length = 1;
      chunk.state &&= { read: chunk.state.write + Number(tokenIds.length > 1), write: chunk.state.write + 1 };
    }
    // With the target's own draw, the two agree wherever their distributions are close.
    const uniform = uniformAt(spec.seed, context.length + tokenIds.length - spec.prompt.length);
    chunk.sample = { params: own.params, uniform, banned: [] };
    return chunk;
  }

  #run(chunks: readonly Chunk[]) {
    const beganMs = this.#now();
    this.#executor.submit({ chunks });
    return { samples: this.#executor.collect(), ms: this.#now() - beganMs };
  }
}
