import type { Move } from "./beam-search.ts";
import type { Request } from "./request.ts";
import type { Sequence } from "./sequence.ts";

/** A beam's first child keeps its sequence. Its others take over those of beams that have none. */
export function moveBeams(request: Request, moves: readonly Move[]): void {
  const parents = moves.map(({ parent }) => request.sequences[parent] as Sequence);
  const childless = request.sequences.filter((sequence) => !parents.includes(sequence));
  const children = parents.map((parent, beam) =>
    parents.indexOf(parent) === beam ? parent : (childless.pop() ?? parent.blank()).follow(parent),
  );
  for (const sequence of childless) sequence.releaseBlocks();
  for (const [beam, { tokenId }] of moves.entries()) children[beam]?.acceptToken(tokenId);
  request.sequences = children as [Sequence];
}

/**
 * Gives blocks to a request that has none beyond its first sequence's prefix. Each further beam shares what it can
 * with an earlier one, and so must be computed after it.
 */
export function allocateBeams({ sequences, spec }: Request): void {
  for (const [beam, sequence] of sequences.entries()) {
    const earlier = sequences.slice(0, beam);
    const common = earlier.map((other) => sequence.commonLength(other, spec.prompt.length));
    const longest = Math.max(...common);
    const nearest = earlier[common.indexOf(longest)];
    if (nearest) sequence.borrow(nearest, longest);
    sequence.allocateMissingBlocks([]);
  }
}

/** How many of a beam's blocks an earlier beam holds too. Beams that have parted never meet again. */
export function sharedBlocks({ sequences }: Request, beam: number): number {
  const { blocks } = sequences[beam] as Sequence;
  const earlier = sequences.slice(0, beam);
  return blocks.findLastIndex((block, at) => earlier.some((other) => other.blocks[at] === block)) + 1;
}
