import type { Sample } from "../executor.ts";
import type { Request, RequestSpec } from "../scheduler/request.ts";
import type { ScheduledStep } from "../scheduler/scheduled-step.ts";
import type { SpeculationStats } from "../types.ts";
import { Acceptance, Calibration } from "./acceptance.ts";
import { DraftPolicy, type StepOutcome } from "./draft-policy.ts";
import type { Context, Costs, Draft, Proposer } from "./proposer.ts";

export interface SpeculationConfig {
  /** The longest draft. */
  maxTokens: number;
  vocabSize: number;
}

export interface SpeculationSetup extends SpeculationConfig {
  proposer: Proposer;
  /** In milliseconds. */
  now(): number;
  policy?: DraftPolicy | undefined;
}

/** A draft with each token's expected gain. Its last token may not be worth verifying, but is kept to learn from. */
class ScoredDraft implements Draft {
  readonly context: Context;
  readonly spec: RequestSpec;
  readonly tokenIds: number[] = [];
  readonly probabilities: number[] = [];
  chance = 1;
  /** For each token that is worth verifying, the expected saving less the cost of its row. In descending order. */
  readonly gainsMs: number[] = [];
  readonly acceptance: Acceptance;
  readonly maxCatchUpMs: number;
  readonly #maxLength: number;
  readonly #vocabSize: number;
  readonly #rejectionValue: number;
  readonly #costs: Costs;

  constructor(request: Request, acceptance: Acceptance, setup: SpeculationSetup, costs: Costs, catchUpMs: number) {
    this.context = request.sequences[0];
    this.spec = request.spec;
    this.acceptance = acceptance;
    this.maxCatchUpMs = catchUpMs;
    this.#maxLength = Math.min(setup.maxTokens, request.maxDraftLength);
    this.#vocabSize = setup.vocabSize;
    this.#rejectionValue = setup.proposer.rejectionValue ?? 0;
    this.#costs = costs;
  }

  add(tokenId: number, probability: number): boolean {
    // Nothing follows a stop token, and an id past the vocabulary stands for a prompt's embedding.
    if (tokenId >= this.#vocabSize || this.spec.stopTokenIds.includes(tokenId)) return false;
    this.tokenIds.push(tokenId);
    this.probabilities.push(probability);
    this.chance *= this.acceptance.estimate(probability);
    // The further a token is from the verified ones, the less its rejection teaches.
    const expectedTokens = this.chance + ((1 - this.chance) * this.#rejectionValue) / this.tokenIds.length;
    const gainMs = expectedTokens * this.#costs.tokenMs - this.#costs.rowMs;
    return gainMs >= 0 && this.gainsMs.push(gainMs) < this.#maxLength;
  }
}

/** Cuts the drafts to the `limit` tokens with the highest gains. Gives none if their total gain is below `fixedMs`. */
function selectTokens(drafts: readonly (ScoredDraft | undefined)[], limit: number, fixedMs: number): number[][] {
  let gainsMs: number[] = [];
  for (const draft of drafts) if (draft) gainsMs.push(...draft.gainsMs);
  if (gainsMs.length > limit) gainsMs = gainsMs.sort((a, b) => b - a).slice(0, limit);
  if (gainsMs.length === 0 || gainsMs.reduce((sum, gainMs) => sum + gainMs) < fixedMs) return [];
  const least = gainsMs.reduce((a, b) => Math.min(a, b));
  return drafts.map((draft) => draft?.tokenIds.slice(0, draft.gainsMs.findLastIndex((ms) => ms >= least) + 1) ?? []);
}

/** What is known of a step when it is scheduled. */
interface StepRecord extends Pick<StepOutcome, "waited" | "catchUpMs" | "proposeMs"> {
  /** By their place in the step's `sampled`. */
  drafts: (ScoredDraft | undefined)[];
  proposed: boolean;
}

/**
 * Speculative decoding. It appends a proposer's drafts to the chunks of a step, which then samples after every token.
 * A draw depends only on the seed and the token's index, so a draft token is accepted exactly if it is the one drawn.
 */
export class Speculator {
  readonly #setup: SpeculationSetup;
  readonly #policy: DraftPolicy;
  readonly #predictRemaining: (request: Request) => number;
  readonly #acceptances = new WeakMap<Request, Acceptance>();
  #calibrations = { greedy: new Calibration(), sampled: new Calibration() };
  #stats: SpeculationStats;
  /** For each decode step in flight. */
  readonly #records = new WeakMap<ScheduledStep, StepRecord>();
  /** Whether the step that is scheduled next was kept from overlapping, which its time will show. */
  #isWaiting = false;
  #lastStepEndedMs = 0;

  constructor(setup: SpeculationSetup, predictRemaining: (request: Request) => number) {
    this.#setup = setup;
    this.#policy = setup.policy ?? new DraftPolicy();
    this.#predictRemaining = predictRemaining;
    this.#stats = this.#createStats();
  }

  stats(): SpeculationStats {
    return { ...this.#stats, acceptedByPosition: [...this.#stats.acceptedByPosition] };
  }

  /** Whether the next step must wait for this one's tokens: to verify its drafts, or to draft from them. */
  waitsFor(step: ScheduledStep): boolean {
    this.#isWaiting = step.draftTokens > 0 || (this.#records.has(step) && this.#policy.isActive);
    return this.#isWaiting;
  }

  /**
   * Adds at most `budget` draft tokens to a step that is otherwise complete. A step with a prefill gets none, since
   * it is bound by compute already, and nor does one that `overlaps` the step whose tokens it continues.
   */
  addDrafts(step: ScheduledStep, budget: number, overlaps: boolean): void {
    const record: StepRecord = { drafts: [], proposed: false, waited: this.#isWaiting, catchUpMs: 0, proposeMs: 0 };
    this.#isWaiting = false;
    if (!step.onlyDecodes) return;
    this.#records.set(step, record);
    if (overlaps || budget <= 0 || !this.#policy.isActive) return;

    const { proposer, now } = this.#setup;
    const beganMs = now();
    const costs = this.#policy.estimateCosts(step.chunks.length);
    record.drafts = step.sampled.map(({ request }) => this.#startDraft(request, costs));
    const wanted = record.drafts.filter((draft) => draft !== undefined);
    const catchUpBeganMs = now();
    const ready = proposer.catchUp(wanted, costs);
    record.catchUpMs = now() - catchUpBeganMs;
    record.proposed = ready.length > 0;
    proposer.propose(ready, costs);
    const limit = Math.min(budget, this.#policy.findTokenLimit(step.chunks.length));
    step.addDrafts(selectTokens(record.drafts, limit, this.#policy.fixedMs), limit);
    record.proposeMs = now() - beganMs - record.catchUpMs;
  }

  /** Learns from a step that has ended. */
  observe(step: ScheduledStep, samples: readonly Sample[]): void {
    const endedMs = this.#setup.now();
    const ms = endedMs - this.#lastStepEndedMs;
    this.#lastStepEndedMs = endedMs;
    const record = this.#records.get(step);
    if (!record) {
      this.#policy.observePrefill();
      return;
    }
    let acceptedTokens = 0;
    for (const [at, draft] of record.drafts.entries()) {
      const { index, draft: verified = [] } = step.sampled[at] as ScheduledStep["sampled"][number];
      if (draft) acceptedTokens += this.#observeDraft(draft, samples.slice(index, index + verified.length + 1));
    }
    const { draftTokens, chunks } = step;
    const { proposed, waited, catchUpMs } = record;
    const observeMs = this.#setup.now() - endedMs;
    const proposeMs = record.proposeMs + observeMs;
    const outcome = { sequences: chunks.length, draftTokens, acceptedTokens, proposed, waited, catchUpMs, proposeMs };
    this.#policy.observeDecode(outcome, ms + observeMs);
    this.#lastStepEndedMs += observeMs;
  }

  /** The request has finished, or was preempted. */
  release(request: Request): void {
    this.#setup.proposer.release(request.sequences[0]);
  }

  reset(): void {
    this.#setup.proposer.reset?.();
    this.#policy.reset();
    this.#calibrations = { greedy: new Calibration(), sampled: new Calibration() };
    this.#stats = this.#createStats();
  }

  #createStats(): SpeculationStats {
    return { drafts: 0, draftTokens: 0, acceptedTokens: 0, acceptedByPosition: Array(this.#setup.maxTokens).fill(0) };
  }

  #startDraft(request: Request, costs: Costs): ScoredDraft | undefined {
    if (request.maxDraftLength === 0) return undefined;
    const { greedy, sampled } = this.#calibrations;
    const acceptance =
      this.#acceptances.get(request) ?? new Acceptance(request.spec.params.temperature > 0 ? sampled : greedy);
    this.#acceptances.set(request, acceptance);
    const catchUpMs = this.#policy.findCatchUpMs(costs, this.#predictRemaining(request));
    return new ScoredDraft(request, acceptance, this.#setup, costs, catchUpMs);
  }

  /** Returns how many tokens were accepted. The last sample also tells of a token that was proposed but not verified. */
  #observeDraft({ context, tokenIds, probabilities, acceptance }: ScoredDraft, samples: readonly Sample[]): number {
    const stats = this.#stats;
    const verified = samples.length - 1;
    let accepted = 0;
    for (let at = 0; at < tokenIds.length; at++) {
      const sample = samples[at] as Sample;
      const wasRight = sample.kind === "token" && sample.tokenId === tokenIds[at];
      acceptance.observe(probabilities[at] as number, wasRight);
      if (!wasRight || at === verified) break;
      (stats.acceptedByPosition[accepted++] as number)++;
    }
    const afterRejected = samples.slice(accepted + 1);
    if (afterRejected.length > 0 && afterRejected.every((sample) => sample.kind === "token")) {
      const sampledIds = afterRejected.map(({ tokenId }) => tokenId);
      this.#setup.proposer.observeRejected?.(context, accepted, sampledIds);
    }
    stats.drafts += Math.sign(verified);
    stats.draftTokens += verified;
    stats.acceptedTokens += accepted;
    return accepted;
  }
}
