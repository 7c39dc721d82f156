/** Up to here, a loop is quicker than making a view to copy from. */
const SHORT_RUN = 64;

/** A growing list of 32-bit fields, which is how a step's arrays cross the ABI without an object for each struct. */
export class StructArray {
  #ints = new Int32Array(256);
  #floats = new Float32Array(this.#ints.buffer);
  #length = 0;

  /** The fields so far, followed by spare room. */
  get array(): Int32Array {
    return this.#ints;
  }

  get length(): number {
    return this.#length;
  }

  clear(): void {
    this.#length = 0;
  }

  int(value: number | boolean): this {
    const at = this.#reserve(1);
    this.#ints[at] = Number(value);
    return this;
  }

  float(value: number): this {
    const at = this.#reserve(1);
    this.#floats[at] = value;
    return this;
  }

  /** Appends `values[start]` to `values[end - 1]`. */
  ints(values: ArrayLike<number>, start: number, end: number): void {
    if (end > values.length) throw new RangeError(`${end} values were needed, and ${values.length} given`);
    const offset = this.#reserve(end - start) - start;
    const ints = this.#ints;
    if (end - start > SHORT_RUN && values instanceof Int32Array) ints.set(values.subarray(start, end), offset + start);
    else for (let index = start; index < end; index++) ints[offset + index] = values[index] as number;
  }

  floats(values: Float32Array): void {
    const at = this.#reserve(values.length);
    this.#floats.set(values, at);
  }

  #reserve(count: number): number {
    const at = this.#length;
    this.#length += count;
    if (this.#length > this.#ints.length) {
      const grown = new Int32Array(2 * this.#length);
      grown.set(this.#ints);
      this.#ints = grown;
      this.#floats = new Float32Array(grown.buffer);
    }
    return at;
  }
}
