import type { SampledToken, SamplingParams, TokenLogprob } from "../executor.ts";
import type { RequestSpec } from "./request.ts";

export interface BeamRule {
  width: number;
  /** An answer scores its log-probability over its length to this power. */
  lengthPenalty: number;
}

/** A beam's newest token. Beams share the tokens before it. */
interface Path {
  previous: Path | undefined;
  token: SampledToken;
  /** Of all its tokens together. */
  logprob: number;
}

interface Ended {
  path: Path;
  score: number;
  reason: "stop" | "length" | "aborted";
}

export type Answer = Omit<Ended, "path"> & { tokens: SampledToken[] };

/** A beam of the next step: which of the present ones it continues, and how. */
export interface Move {
  parent: number;
  tokenId: number;
}

/** Decides which beams go on and which end, as transformers does by default. It knows nothing of the cache. */
export class BeamSearch {
  /** Asks for as many candidates as one beam could contribute. */
  readonly params: SamplingParams;
  readonly #beams: BeamRule;
  readonly #outputLimit: number;
  readonly #reportedTop: number | undefined;
  /** Both best first. Before the first token there is one beam, with no path. */
  #running: (Path | undefined)[] = [undefined];
  #ended: Ended[] = [];
  readonly #offers = new Map<number, TokenLogprob[]>();
  #length = 0;

  constructor(beams: BeamRule, { params, stopTokenIds, listenerMayStop }: RequestSpec, outputLimit: number) {
    this.#beams = beams;
    this.#outputLimit = outputLimit;
    this.#reportedTop = params.logprobs;
    const candidates = beams.width * (listenerMayStop ? 2 : 1) + stopTokenIds.length;
    this.params = { ...params, temperature: 0, scoresBeam: true, logprobs: Math.max(candidates, params.logprobs ?? 0) };
  }

  /** Takes a beam's likeliest tokens, and tells whether every beam's are in. Recomputed beams take several steps. */
  offer(beam: number, { logprobs }: SampledToken): boolean {
    this.#offers.set(beam, logprobs?.top.filter(({ logprob }) => logprob > Number.NEGATIVE_INFINITY) ?? []);
    return this.#offers.size === this.#running.length;
  }

  forgetOffers(): void {
    this.#offers.clear();
  }

  /** The beams that go on, best first. With none, the search is over. */
  advance(stops: (move: Move) => boolean): Move[] {
    const { width } = this.#beams;
    const atLimit = ++this.#length === this.#outputLimit;
    const moves: Move[] = [];
    const running: Path[] = [];
    for (const [rank, candidate] of this.#rankCandidates().entries()) {
      if (moves.length === width || (atLimit && rank === width)) break;
      const stopped = stops(candidate);
      if (!stopped && !atLimit) {
        moves.push(candidate);
        running.push(this.#pathOf(candidate));
      } else if (rank < width) {
        this.#end(this.#pathOf(candidate), stopped ? "stop" : "length");
      }
    }
    this.#offers.clear();
    const [best] = running;
    const worstEnded = this.#ended[width - 1];
    const hopeless = best && worstEnded && this.#score(best) <= worstEnded.score;
    this.#running = hopeless ? [] : running;
    return hopeless ? [] : moves;
  }

  /** The best answers. Beams that are still running count as cut off. */
  answers(count: number): Answer[] {
    for (const path of this.#running.splice(0)) if (path) this.#end(path, "aborted");
    return this.#ended.slice(0, count).map(({ path, score, reason }) => {
      const tokens: SampledToken[] = [];
      for (let at: Path | undefined = path; at; at = at.previous) tokens.push(at.token);
      return { tokens: tokens.reverse(), score, reason };
    });
  }

  #rankCandidates() {
    const candidates = this.#running.flatMap((path, parent) =>
      (this.#offers.get(parent) ?? []).map(({ tokenId, logprob }) => ({
        parent,
        tokenId,
        logprob,
        total: (path?.logprob ?? 0) + logprob,
      })),
    );
    return candidates.sort((a, b) => b.total - a.total);
  }

  #pathOf({ parent, tokenId, logprob, total }: Move & { logprob: number; total: number }): Path {
    const token: SampledToken = { kind: "token", tokenId };
    if (this.#reportedTop !== undefined) {
      token.logprobs = { chosen: logprob, top: this.#offers.get(parent)?.slice(0, this.#reportedTop) ?? [] };
    }
    return { previous: this.#running[parent], token, logprob: total };
  }

  #score({ logprob }: Path): number {
    return logprob / this.#length ** this.#beams.lengthPenalty;
  }

  #end(path: Path, reason: Ended["reason"]): void {
    const ended = [...this.#ended, { path, score: this.#score(path), reason }];
    this.#ended = ended.sort((a, b) => b.score - a.score).slice(0, this.#beams.width);
  }
}
