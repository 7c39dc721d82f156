import { expect, test } from "vitest";
import { BlockPool, type PoolShape } from "../../../src/engine/cache/block-pool.ts";
import { hashPrefixKey } from "../../../src/engine/cache/prefix-cache.ts";

const createPool = (shape: PoolShape) => new BlockPool(shape, [{ window: null }]);

function createKey(...tokens: number[]) {
  return { salt: 0, longRope: false, parent: undefined, tokens: Int32Array.from(tokens) };
}

function cacheBlock(pool: BlockPool, ...tokens: number[]): number {
  const block = pool.allocate();
  pool.prefixCache.add(createKey(...tokens), [block]);
  pool.release(block);
  return block;
}

function lookUp(pool: BlockPool, ...tokens: number[]): number[] {
  return pool.prefixCache.find(createKey(...tokens))?.entries.map(({ block }) => block) ?? [];
}

test("a huge pool touches no more blocks than it holds and caches at once", () => {
  const pool = createPool({ blockSize: 2, blockCount: 2 ** 31, prefixCacheTokens: 6 });
  const touched = new Set(Array.from({ length: 1000 }, (_, index) => cacheBlock(pool, index, index)));
  expect([...touched]).toEqual([0, 1, 2, 3]);
  expect(pool.stats()).toMatchObject({ heldBlocks: 0, cachedBlocks: 3, peakHeldBlocks: 1, peakUsedBlocks: 4 });
});

test("a full pool evicts the block that was used longest ago", () => {
  const pool = createPool({ blockSize: 2, blockCount: 2, prefixCacheTokens: 100 });
  const [first, second] = [cacheBlock(pool, 1, 1), cacheBlock(pool, 2, 2)];
  pool.retain(first);
  pool.release(first);
  expect(pool.allocate()).toBe(second);
  expect([lookUp(pool, 1, 1), lookUp(pool, 2, 2)]).toEqual([[first], []]);
});

test("blocks whose hashes collide are told apart by their tokens", () => {
  const makeTokens = (index: number) => [index % 1000, Math.floor(index / 1000)];
  const indexByHash = new Map<number, number>();
  let index = 0;
  const hash = () => hashPrefixKey(createKey(...makeTokens(index)));
  while (!indexByHash.has(hash())) indexByHash.set(hash(), index++);
  const [earlier, later] = [makeTokens(indexByHash.get(hash()) as number), makeTokens(index)];

  const pool = createPool({ blockSize: 2, blockCount: 4, prefixCacheTokens: 100 });
  const block = cacheBlock(pool, ...earlier);
  cacheBlock(pool, ...later);
  expect([lookUp(pool, ...earlier), lookUp(pool, ...later)]).toEqual([[block], []]);
});
