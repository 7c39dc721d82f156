/** A model's configuration, from its inputs' types. A name that ends in ! is required. */
export function configOf(name, inputs, rest = {}) {
  const input = Object.entries({ "text_input!": "STRING", ...inputs }).map(([key, type]) => ({
    name: key.replace("!", ""),
    data_type: `TYPE_${type}`,
    dims: [1],
    optional: !key.endsWith("!"),
  }));
  return { name, max_batch_size: 8, input, model_transaction_policy: { decoupled: true }, ...rest };
}

export const ENSEMBLE = configOf("ensemble", {
  ...{ "max_tokens!": "INT32", stream: "BOOL", end_id: "INT32", min_length: "INT32", stop_words: "STRING" },
  ...{ temperature: "FP32", top_k: "INT32", top_p: "FP32" },
});
