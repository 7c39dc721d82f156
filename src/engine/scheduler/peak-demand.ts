/** A sequence's claim on the cache: it grows by a token a step, then gives everything back. */
export interface Claim {
  /** Not counting those in blocks that it borrows. */
  tokens: number;
  /** The steps that it runs after the present one. */
  steps: number;
}

/** The most blocks that the claims need at any one time. The peak comes just before one of them ends. Sorts `claims`. */
export function peakDemand(claims: Claim[], blockSize: number): number {
  claims.sort((a, b) => b.steps - a.steps);
  let peak = 0;
  let alive = 0;
  let tokens = 0;
  for (const claim of claims) {
    alive++;
    // At worst, each one's last block holds a single token.
    tokens += claim.tokens + blockSize - 1;
    peak = Math.max(peak, tokens + alive * claim.steps);
  }
  return Math.floor(peak / blockSize);
}
