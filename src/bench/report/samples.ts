export const STATISTICS = ["mean", "min", "p50", "p90", "p95", "p99", "max"] as const;
export type Statistic = (typeof STATISTICS)[number];
/** `std` is the standard deviation of the samples themselves, as numpy has it. */
export type Distribution = Record<Statistic | "std", number>;

/** The samples needed for one of them to lie beyond the percentile. */
export const SAMPLES_NEEDED: Partial<Record<Statistic, number>> & { p99: number } = { p90: 10, p95: 20, p99: 100 };

/** Percentiles are exact up to this many samples. */
const EXACT_SAMPLES = 1_000_000;

// Past that, a sample is known by its float32 exponent and first ten bits, and stands for the middle of that range.
const DROPPED_BITS = 13;
const float = new Float32Array(1);
const bits = new Uint32Array(float.buffer);

function prefixOf(value: number): number {
  float[0] = value;
  return (bits[0] as number) >>> DROPPED_BITS;
}

/** Under a microsecond, which records do not resolve. */
const SMALLEST = 2 ** -10;
const LARGEST = 2 ** 32;
const FIRST_PREFIX = prefixOf(SMALLEST);

function bucketOf(value: number): number {
  return value < SMALLEST ? 0 : 1 + prefixOf(Math.min(value, LARGEST)) - FIRST_PREFIX;
}

function middleOf(bucket: number): number {
  if (bucket === 0) return 0;
  bits[0] = ((bucket - 1 + FIRST_PREFIX) << DROPPED_BITS) + 2 ** (DROPPED_BITS - 1);
  return float[0] as number;
}

/** Any number of durations in bounded memory. Percentiles are exact up to `exactUpTo` samples, then within 0.05%. */
export class Samples {
  readonly #exactUpTo: number;
  #values = new Float64Array(64);
  #sorted = true;
  #buckets: Float64Array | undefined;
  #count = 0;
  #sum = 0;
  #sumOfSquares = 0;
  #min = Number.POSITIVE_INFINITY;
  #max = Number.NEGATIVE_INFINITY;

  constructor(exactUpTo = EXACT_SAMPLES) {
    this.#exactUpTo = exactUpTo;
  }

  get count(): number {
    return this.#count;
  }

  get exact(): boolean {
    return this.#buckets === undefined;
  }

  add(value: number): void {
    if (this.#count === this.#exactUpTo) this.#startCounting();
    if (this.#buckets) (this.#buckets[bucketOf(value)] as number)++;
    else this.#keep(value);
    this.#count++;
    this.#sum += value;
    this.#sumOfSquares += value * value;
    if (value < this.#min) this.#min = value;
    if (value > this.#max) this.#max = value;
  }

  /** Interpolates linearly, as numpy does. NaN with no sample. */
  quantile(share: number): number {
    if (this.#count === 0) return Number.NaN;
    const rank = (this.#count - 1) * share;
    const below = this.#at(Math.floor(rank));
    return below + (this.#at(Math.ceil(rank)) - below) * (rank % 1);
  }

  distribution(): Distribution | null {
    if (this.#count === 0) return null;
    const at = (share: number) => this.quantile(share);
    const mean = this.#sum / this.#count;
    const std = Math.sqrt(Math.max(0, this.#sumOfSquares / this.#count - mean * mean));
    return { mean, std, min: this.#min, p50: at(0.5), p90: at(0.9), p95: at(0.95), p99: at(0.99), max: this.#max };
  }

  #keep(value: number): void {
    if (this.#count === this.#values.length) {
      const larger = new Float64Array(Math.min(2 * this.#count, this.#exactUpTo));
      larger.set(this.#values);
      this.#values = larger;
    }
    this.#values[this.#count] = value;
    this.#sorted = false;
  }

  #startCounting(): void {
    const buckets = new Float64Array(bucketOf(LARGEST) + 1);
    for (const value of this.#values.subarray(0, this.#count)) (buckets[bucketOf(value)] as number)++;
    this.#buckets = buckets;
    this.#values = new Float64Array(0);
  }

  #at(rank: number): number {
    if (!this.#buckets) {
      if (!this.#sorted) this.#values.subarray(0, this.#count).sort();
      this.#sorted = true;
      return this.#values[rank] as number;
    }
    let bucket = -1;
    for (let seen = 0; seen <= rank; ) seen += this.#buckets[++bucket] as number;
    return Math.min(this.#max, Math.max(this.#min, middleOf(bucket)));
  }
}
