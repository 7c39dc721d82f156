import { InputError } from "../errors.ts";
import { describeValue } from "./describe-value.ts";
import type { GenerationSettings } from "./types.ts";

type Table = NonNullable<GenerationSettings["promptEmbeddingTable"]>;

/** The largest f16, which is what a GPU may compute in. */
const LARGEST_VALUE = 65_504;

const isValue = (value: unknown) => typeof value === "number" && Math.abs(value) <= LARGEST_VALUE;

export function checkEmbeddingTable(table: Table, hiddenSize: number): void {
  for (const [index, row] of table.entries()) {
    const where = `Row ${index} of promptEmbeddingTable`;
    if (!Array.isArray(row) && !(row instanceof Float32Array)) {
      throw new InputError(`${where} must be an array of numbers, not ${describeValue(row)}.`);
    }
    if (row.length !== hiddenSize) {
      throw new InputError(`${where} has ${row.length} values, but the model's hidden size is ${hiddenSize}.`);
    }
    for (const value of row) {
      if (isValue(value)) continue;
      throw new InputError(
        `${where} has ${describeValue(value)}. Values are numbers from -${LARGEST_VALUE} to ${LARGEST_VALUE}.`,
      );
    }
  }
}

export function flatten(table: Table, hiddenSize: number): Float32Array {
  const values = new Float32Array(table.length * hiddenSize);
  for (const [index, row] of table.entries()) values.set(row, index * hiddenSize);
  return values;
}

/** The token `vocabSize + i` stands for row `i`. A prompt that has no such token gets all the rows before it. */
export function placeRows(tokens: Int32Array, rowCount: number, vocabSize: number): Int32Array {
  if (rowCount === 0 || tokens.some((token) => token >= vocabSize)) return tokens;
  const placed = new Int32Array(rowCount + tokens.length);
  for (let row = 0; row < rowCount; row++) placed[row] = vocabSize + row;
  placed.set(tokens, rowCount);
  return placed;
}
