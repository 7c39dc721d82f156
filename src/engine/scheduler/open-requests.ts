import type { BlockPool } from "../cache/block-pool.ts";
import { BadWords } from "./bad-words.ts";
import { BeamSearch } from "./beam-search.ts";
import { type Capacity, outputCapacity } from "./capacity.ts";
import { choiceIds, type Request, type RequestSpec } from "./request.ts";
import { Sequence } from "./sequence.ts";

/**
 * A beam search is one request. Sampled answers need nothing of each other, so each is a request of its own: they can
 * then outnumber the batch, and a small cache runs them in turn where a group would have to cut them short.
 */
export function openRequests(given: RequestSpec, room: Capacity, pool: BlockPool): Request[] {
  const { id: family, beams, choices = 1 } = given;
  const outputLimit = Math.min(given.maxTokens, outputCapacity(given, room));
  const badWords = given.badWords && new BadWords(given.badWords);
  const specs =
    beams || choices === 1
      ? [given]
      : choiceIds(given).map((id, choice) => ({ ...given, id, choices: 1, seed: given.seed + choice }));
  return specs.map((spec) => ({
    spec,
    family,
    outputLimit,
    seats: beams?.width ?? 1,
    search: beams && new BeamSearch(beams, spec, outputLimit),
    badWords,
    sequences: [new Sequence(spec.prompt, spec.prefixSalt, pool, room.blockSize)],
    state: "waiting",
    borrowedBlocks: 0,
    cachedTokens: undefined,
    previous: undefined,
    next: undefined,
  }));
}
