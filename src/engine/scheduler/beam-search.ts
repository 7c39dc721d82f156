import type { SampledToken, SamplingParams, TokenLogprob } from "../executor.ts";

export interface BeamSearchParams {
  width: number;
  /** An output's score is its cumulative log-probability divided by its length to this power. */
  lengthPenalty: number;
}

/** The parts of a request that decide how many candidates each beam must give. */
interface SearchedRequest {
  params: SamplingParams;
  stopTokenIds: readonly number[];
  hasStopStrings: boolean;
}

/** A beam's newest token. Beams share the nodes of the tokens before it. */
interface BeamNode {
  previous: BeamNode | undefined;
  token: SampledToken;
  cumulativeLogprob: number;
}

interface FinishedBeam {
  node: BeamNode;
  score: number;
  reason: "stop" | "length" | "aborted";
}

export type BeamOutput = Omit<FinishedBeam, "node"> & { tokens: SampledToken[] };

/** A beam of the next step: the index of the beam that it extends, and its new token. */
export interface BeamContinuation {
  parent: number;
  tokenId: number;
}

interface Candidate extends BeamContinuation {
  logprob: number;
  cumulativeLogprob: number;
}

/** Decides which beams continue and which finish, as transformers does by default. It knows nothing of the cache. */
export class BeamSearch {
  /** These ask for as many top log-probabilities as one beam could contribute to the next step. */
  readonly samplingParams: SamplingParams;
  readonly #search: BeamSearchParams;
  readonly #outputLimit: number;
  /** How many top log-probabilities the caller asked for. */
  readonly #reportedLogprobs: number | undefined;
  /** Both lists are best first. Before the first token there is one running beam, which has no node. */
  #running: (BeamNode | undefined)[] = [undefined];
  #finished: FinishedBeam[] = [];
  /** The likeliest next tokens of each running beam that has been sampled. */
  readonly #topTokens = new Map<number, TokenLogprob[]>();
  #length = 0;

  constructor(search: BeamSearchParams, { params, stopTokenIds, hasStopStrings }: SearchedRequest, limit: number) {
    this.#search = search;
    this.#outputLimit = limit;
    this.#reportedLogprobs = params.logprobs;
    const candidates = search.width * (hasStopStrings ? 2 : 1) + stopTokenIds.length;
    const logprobs = Math.max(candidates, params.logprobs ?? 0);
    this.samplingParams = { ...params, temperature: 0, scoresBeam: true, logprobs };
  }

  /** Returns whether every beam now has a sample. After a preemption, the samples can come in different steps. */
  addSample(beam: number, { logprobs }: SampledToken): boolean {
    this.#topTokens.set(beam, logprobs?.top.filter(({ logprob }) => logprob > Number.NEGATIVE_INFINITY) ?? []);
    return this.#topTokens.size === this.#running.length;
  }

  discardSamples(): void {
    this.#topTokens.clear();
  }

  /** Returns the beams that continue, best first. If there are none, the search is over. */
  advance(stops: (candidate: BeamContinuation) => boolean): BeamContinuation[] {
    const { width } = this.#search;
    const atLimit = ++this.#length === this.#outputLimit;
    const continuations: BeamContinuation[] = [];
    const running: BeamNode[] = [];
    for (const [rank, candidate] of this.#rankCandidates().entries()) {
      if (continuations.length === width || (atLimit && rank === width)) break;
      const stopped = stops(candidate);
      if (!stopped && !atLimit) {
        continuations.push(candidate);
        running.push(this.#createNode(candidate));
      } else if (rank < width) {
        this.#finishBeam(this.#createNode(candidate), stopped ? "stop" : "length");
      }
    }
    this.discardSamples();
    const [best] = running;
    const worstFinished = this.#finished[width - 1];
    const cannotImprove = best && worstFinished && this.#score(best) <= worstFinished.score;
    this.#running = cannotImprove ? [] : running;
    return cannotImprove ? [] : continuations;
  }

  /** Ends the search and returns its best `count` outputs. Beams that are still running count as aborted. */
  finish(count: number): BeamOutput[] {
    for (const node of this.#running.splice(0)) if (node) this.#finishBeam(node, "aborted");
    return this.#finished.slice(0, count).map(({ node, score, reason }) => {
      const tokens: SampledToken[] = [];
      for (let at: BeamNode | undefined = node; at; at = at.previous) tokens.push(at.token);
      return { tokens: tokens.reverse(), score, reason };
    });
  }

  #rankCandidates(): Candidate[] {
    const candidates = this.#running.flatMap((node, parent) =>
      (this.#topTokens.get(parent) ?? []).map(({ tokenId, logprob }) => ({
        parent,
        tokenId,
        logprob,
        cumulativeLogprob: (node?.cumulativeLogprob ?? 0) + logprob,
      })),
    );
    return candidates.sort((a, b) => b.cumulativeLogprob - a.cumulativeLogprob);
  }

  #createNode({ parent, tokenId, logprob, cumulativeLogprob }: Candidate): BeamNode {
    const token: SampledToken = { kind: "token", tokenId };
    if (this.#reportedLogprobs !== undefined) {
      token.logprobs = { chosen: logprob, top: this.#topTokens.get(parent)?.slice(0, this.#reportedLogprobs) ?? [] };
    }
    return { previous: this.#running[parent], token, cumulativeLogprob };
  }

  #score({ cumulativeLogprob }: BeamNode): number {
    return cumulativeLogprob / this.#length ** this.#search.lengthPenalty;
  }

  #finishBeam(node: BeamNode, reason: FinishedBeam["reason"]): void {
    const finished = [...this.#finished, { node, score: this.#score(node), reason }];
    this.#finished = finished.sort((a, b) => b.score - a.score).slice(0, this.#search.width);
  }
}
