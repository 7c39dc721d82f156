import { invalid } from "../refusal.ts";
import type { Row } from "./inputs.ts";

/** The rows of a prompt's table, if it has any. A flat list is cut at the model's width. */
export function embeddingTableOf(row: Row, hiddenSize: number): number[][] | undefined {
  const { prompt_embedding_table: table, prompt_vocab_size: declared = 0 } = row;
  const { values = [], width = hiddenSize } = table ?? {};
  if (values.length > 0 && (width !== hiddenSize || values.length % width !== 0)) {
    const given = table?.width === undefined ? `${values.length} values` : `rows of ${width} values`;
    throw invalid("prompt_embedding_table", `has ${given}, but the model's hidden size is ${hiddenSize}`);
  }
  const count = values.length / hiddenSize;
  if (declared !== 0 && declared !== count) {
    throw invalid("prompt_vocab_size", `is ${declared}, but prompt_embedding_table has ${count} rows`);
  }
  if (count === 0) return undefined;
  return Array.from({ length: count }, (_, at) => values.slice(at * width, (at + 1) * width));
}
