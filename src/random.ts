function scramble(value: number): number {
  let bits = Math.imul(value ^ (value >>> 16), 0x21f0aaad);
  bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
  return (bits ^ (bits >>> 15)) >>> 0;
}

/** Draw number `index` of the stream that `seed` names, in [0, 1). It has no state, so any draw can be repeated. */
export function uniformAt(seed: number, index: number): number {
  const key = scramble(scramble(Math.floor(seed / 2 ** 32) + 0x9e3779b9) ^ seed);
  return scramble(scramble(index + key) ^ Math.imul(key, 0x85ebca6b)) / 2 ** 32;
}

/** A generator of numbers in [0, 1) that repeats exactly for a seed. */
export function seededRandom(seed: number): () => number {
  let index = 0;
  return () => uniformAt(seed, index++);
}
