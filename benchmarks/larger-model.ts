// A slowdown whose size is known without timing anything: the same model, with a tenth more of all its work.
import { copyFileSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

interface Tensor {
  dtype: string;
  shape: number[];
  bytes: Buffer;
}

function readTensors(path: string): Map<string, Tensor> {
  const file = readFileSync(path);
  const start = 8 + Number(file.readBigUInt64LE());
  const { __metadata__: _, ...header } = JSON.parse(file.toString("utf8", 8, start));
  return new Map(
    Object.entries<Tensor & { data_offsets: [number, number] }>(header).map(
      ([name, { dtype, shape, data_offsets }]) => [
        name,
        { dtype, shape, bytes: file.subarray(start + data_offsets[0], start + data_offsets[1]) },
      ],
    ),
  );
}

function writeTensors(path: string, tensors: Map<string, Tensor>): void {
  let end = 0;
  const entries = [...tensors].map(([name, { dtype, shape, bytes }]) => {
    end += bytes.length;
    return [name, { dtype, shape, data_offsets: [end - bytes.length, end] }];
  });
  const text = JSON.stringify(Object.fromEntries(entries));
  const header = Buffer.from(text.padEnd(8 * Math.ceil(text.length / 8)));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(header.length));
  writeFileSync(path, Buffer.concat([length, header, ...[...tensors.values()].map(({ bytes }) => bytes)]));
}

/**
 * Copies a Llama checkpoint with tied embeddings, adding a tenth more layers and a tenth more LM head rows. Greedy
 * answers stay the same: the new layers add zero to the residual, and the new rows repeat old ones, which win the tie.
 */
export function writeLargerModel(from: string, to: string): void {
  const config = JSON.parse(readFileSync(join(from, "config.json"), "utf8"));
  const [layers, rows] = [config.num_hidden_layers, config.vocab_size];
  const [moreLayers, moreRows] = [layers / 10, Math.round(rows / 10)];
  if (!Number.isInteger(moreLayers) || !config.tie_word_embeddings)
    throw new Error("The model needs tied embeddings, and a multiple of ten layers.");
  const tensors = readTensors(join(from, "model.safetensors"));
  for (const [name, tensor] of [...tensors]) {
    const [, layer, part = ""] = /^model\.layers\.(\d+)\.(.*)/.exec(name) ?? [];
    if (Number(layer) < moreLayers) {
      const bytes = /o_proj|down_proj/.test(part) ? Buffer.alloc(tensor.bytes.length) : tensor.bytes;
      tensors.set(`model.layers.${layers + Number(layer)}.${part}`, { ...tensor, bytes });
    } else if (name === "model.embed_tokens.weight") {
      const bytes = Buffer.concat([tensor.bytes, tensor.bytes.subarray(0, (tensor.bytes.length / rows) * moreRows)]);
      tensors.set(name, { ...tensor, shape: [rows + moreRows, config.hidden_size], bytes });
    }
  }
  mkdirSync(to, { recursive: true });
  writeTensors(join(to, "model.safetensors"), tensors);
  const larger = { ...config, num_hidden_layers: layers + moreLayers, vocab_size: rows + moreRows };
  writeFileSync(join(to, "config.json"), JSON.stringify(larger));
  for (const name of ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
    copyFileSync(join(from, name), join(to, name));
}
