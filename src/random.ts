function scramble(value: number): number {
  let bits = Math.imul(value ^ (value >>> 16), 0x21f0aaad);
  bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
  return (bits ^ (bits >>> 15)) >>> 0;
}

/** The `index`-th random number in [0, 1) for `seed`. The generator is counter-based, so any draw can be repeated. */
export function uniformAt(seed: number, index: number): number {
  const key = scramble(scramble(Math.floor(seed / 2 ** 32) + 0x9e3779b9) ^ seed);
  return scramble(scramble(index + key) ^ Math.imul(key, 0x85ebca6b)) / 2 ** 32;
}

/** A seeded generator of numbers in [0, 1). */
export function seededRandom(seed: number): () => number {
  let index = 0;
  return () => uniformAt(seed, index++);
}

/** The seed of another series of draws, unrelated to that of `seed`. */
export function deriveSeed(seed: number, series: number): number {
  return Math.floor(uniformAt(seed, -1000 - series) * 2 ** 32);
}
