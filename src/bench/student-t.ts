import { createRequire } from "node:module";

let cephes: { incbi(a: number, b: number, y: number): number; ndtr(z: number): number } | undefined;

/**
 * Most runs need no quantile, so it is loaded on first use. The package's CommonJS build is ready at once. Its ES module
 * compiles its WebAssembly in the background.
 */
function loadCephes() {
  cephes ??= createRequire(import.meta.url)("cephes") as NonNullable<typeof cephes>;
  return cephes;
}

/** The probability that a standard normal variable exceeds `z`. */
export const normalTail = (z: number) => loadCephes().ndtr(-z);

/**
 * The value that Student's t exceeds with probability `risk`. It comes from the inverse incomplete beta function,
 * because Cephes's own t quantile takes whole degrees of freedom, and Welch's are fractional.
 */
export function criticalT(risk: number, degrees: number): number {
  const x = loadCephes().incbi(degrees / 2, 0.5, 2 * risk);
  return Math.sqrt((degrees * (1 - x)) / x);
}
