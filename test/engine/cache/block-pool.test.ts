import { expect, test } from "vitest";
import { BlockPool } from "../../../src/engine/cache/block-pool.ts";
import { EMPTY_PREFIX, hashContent } from "../../../src/engine/cache/prefix-cache.ts";

const firstBlock = (...tokens: number[]) => ({ salt: 0, parent: EMPTY_PREFIX, tokens: Int32Array.from(tokens) });

function cache(pool: BlockPool, ...tokens: number[]): number {
  const block = pool.allocate();
  pool.publish(block, firstBlock(...tokens));
  pool.release(block);
  return block;
}

const lookUp = (pool: BlockPool, ...tokens: number[]) => pool.match(Int32Array.from(tokens), 0).blocks;

test("a huge pool touches no more blocks than it holds and caches at once", () => {
  const pool = new BlockPool({ blockSize: 2, blockCount: 2 ** 31, prefixCacheTokens: 6 });
  const touched = new Set(Array.from({ length: 1000 }, (_, index) => cache(pool, index, index)));
  expect([...touched]).toEqual([0, 1, 2, 3]);
  expect(pool.counts()).toMatchObject({ heldBlocks: 0, cachedBlocks: 3, peakHeldBlocks: 1, peakUsedBlocks: 4 });
});

test("a full pool evicts the block that was used longest ago", () => {
  const pool = new BlockPool({ blockSize: 2, blockCount: 2, prefixCacheTokens: 100 });
  const [first, second] = [cache(pool, 1, 1), cache(pool, 2, 2)];
  pool.share(first);
  pool.release(first);
  expect(pool.allocate()).toBe(second);
  expect([lookUp(pool, 1, 1), lookUp(pool, 2, 2)]).toEqual([[first], []]);
});

test("blocks whose hashes collide are told apart by their tokens", () => {
  const tokensOf = (index: number) => [index % 1000, Math.floor(index / 1000)];
  const indexByHash = new Map<number, number>();
  let index = 0;
  const hash = () => hashContent(firstBlock(...tokensOf(index)));
  while (!indexByHash.has(hash())) indexByHash.set(hash(), index++);
  const [earlier, later] = [tokensOf(indexByHash.get(hash()) as number), tokensOf(index)];

  const pool = new BlockPool({ blockSize: 2, blockCount: 4, prefixCacheTokens: 100 });
  const block = cache(pool, ...earlier);
  cache(pool, ...later);
  expect([lookUp(pool, ...earlier), lookUp(pool, ...later)]).toEqual([[block], []]);
});
