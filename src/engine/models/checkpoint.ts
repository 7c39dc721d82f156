// Matches a checkpoint's tensors with a graph's weights, one to one.
import { InputError } from "../../errors.ts";
import type { ModelType } from "./architectures/architecture.ts";
import { countParameters, type Graph, isVector, listWeights, sumSizes, untieHead, type Weight } from "./graph.ts";
import type { Quantization } from "./quantization.ts";
import { haveSameBytes, MISMATCH_FIX, readFirstBytes, StoredTensors } from "./stored-tensors.ts";
import type { Checkpoint, FloatFormat, QuantizedTensors, Span, WeightSource } from "./types.ts";

const ROPE_BUFFERS = /\.rotary_(pos_)?emb\.inv_freq$/;
const DEFAULT_PREFIXES = { "model.": ["model.", ""] };

/** The rows that a fused tensor fills when it holds each KV head's queries, key and value in turn. */
function listGroupedQkvRows({ rows: [queries, keys] }: Weight): Span[] {
  if (!queries || keys?.split !== "kv-heads") throw new TypeError("only a QKV weight can be grouped");
  const [groupRows, headSize] = [queries.size / keys.heads, keys.size / keys.heads];
  return Array.from({ length: keys.heads }, (_, head) => [
    { first: head * groupRows, count: groupRows },
    { first: queries.size + head * headSize, count: headSize },
    { first: queries.size + keys.size + head * headSize, count: headSize },
  ]).flat();
}

/** Each tensor that a weight is made from, with the rows that it fills. */
function* listTensors(weight: Weight): Generator<{ name: string; rows: Span[] }> {
  let first = 0;
  for (let expert = 0; expert < (weight.experts ?? 1); expert++) {
    for (const [index, pattern] of weight.tensors.entries()) {
      const count = sumSizes(weight.tensors.length === 1 ? weight.rows : weight.rows.slice(index, index + 1));
      const rows = weight.layout === "grouped-qkv" ? listGroupedQkvRows(weight) : [{ first, count }];
      yield { name: pattern.replace("*", String(expert)), rows };
      first += count;
    }
  }
}

function takeQuantized(
  tensors: StoredTensors,
  module: string,
  [outputs, inputs]: [number, number],
  { method, actOrder, ...quantization }: Quantization,
): QuantizedTensors {
  const groupSize = quantization.groupSize ?? inputs;
  const hasGIdx = actOrder || (method !== "awq" && tensors.remaining.has(`${module}.g_idx`));
  return {
    groupSize,
    qweight: tensors.takeInts(`${module}.qweight`, method === "awq" ? [inputs, outputs / 8] : [inputs / 8, outputs]),
    qzeros: tensors.takeInts(`${module}.qzeros`, [inputs / groupSize, outputs / 8]),
    scales: tensors.takeFloats(`${module}.scales`, [inputs / groupSize, outputs]),
    gIdx: hasGIdx ? tensors.takeInts(`${module}.g_idx`, [inputs]) : undefined,
  };
}

function takeSource(
  tensors: StoredTensors,
  weight: Weight,
  { name, rows }: { name: string; rows: Span[] },
  quantization: Quantization | undefined,
): WeightSource {
  const shape: [number, number] = [rows.reduce((sum, { count }) => sum + count, 0), weight.columns.size];
  if (quantization && weight.role === "linear") {
    return { weight, rows, quantized: takeQuantized(tensors, name.replace(/\.weight$/, ""), shape, quantization) };
  }
  const transposed = weight.layout === "transposed" && !isVector(weight);
  const storedShape = isVector(weight) ? shape.slice(0, 1) : transposed ? shape.toReversed() : shape;
  return { weight, rows, transposed, floats: tensors.takeFloats(name, weight.storedShape ?? storedShape) };
}

/** Qwen3-VL's experts are published as [experts, inputs, outputs]. As transformers does, this goes by the shape. */
function takeStackedExperts(tensors: StoredTensors, weight: Weight, name: string): WeightSource[] {
  const { experts = 1, columns } = weight;
  const count = sumSizes(weight.rows);
  const transposed = tensors.remaining.get(name)?.shape[1] !== count;
  const stack = tensors.takeFloats(name, transposed ? [experts, columns.size, count] : [experts, count, columns.size]);
  const byteLength = stack.byteLength / experts;
  return Array.from({ length: experts }, (_, expert) => ({
    weight,
    rows: [{ first: expert * count, count }],
    transposed,
    floats: { ...stack, byteOffset: stack.byteOffset + expert * byteLength, byteLength },
  }));
}

/** Returns a function that turns the graph's name for a tensor into this checkpoint's. */
function matchPrefixes({ remaining }: StoredTensors, prefixes: Record<string, string[]>): (name: string) => string {
  const names = [...remaining.keys()];
  const matches = Object.entries(prefixes).map(([own, candidates]) => ({
    own,
    stored: candidates.find((prefix) => names.some((name) => name.startsWith(prefix))) ?? candidates[0],
  }));
  return (name) => {
    const match = matches.find(({ own }) => name.startsWith(own));
    return match ? match.stored + name.slice(match.own.length) : name;
  };
}

/**
 * A tied checkpoint may store the shared matrix under either name or both, and this leaves it under the embedding's.
 * Returns false if the two differ. Then transformers does not tie them, whatever the config says.
 */
async function mergeTiedHead({ remaining }: StoredTensors, embeddingName: string, headName: string): Promise<boolean> {
  const head = remaining.get(headName);
  if (!head) return true;
  const embedding = remaining.get(embeddingName) ?? head;
  if (embedding !== head && !(await haveSameBytes(head, embedding))) return false;
  remaining.delete(headName);
  remaining.set(embeddingName, embedding);
  return true;
}

/** AutoGPTQ saved a bias of zeros with every matrix, whether or not the model has one. */
async function dropZeroBiases({ remaining }: StoredTensors, sources: WeightSource[]): Promise<void> {
  for (const source of sources) {
    const bias = "quantized" in source && remaining.get(source.quantized.qweight.name.replace(/qweight$/, "bias"));
    if (bias && (await readFirstBytes(bias, 1 << 20)).every((byte) => byte === 0)) remaining.delete(bias.name);
  }
}

function findFormats(sources: WeightSource[]): Pick<Checkpoint, "format" | "otherFormats"> {
  const formats = new Map<Weight, FloatFormat>();
  for (const source of sources) {
    if (!("floats" in source) || isVector(source.weight)) continue;
    const { format } = source.floats;
    // Only f32 holds both 16-bit formats exactly.
    formats.set(source.weight, (formats.get(source.weight) ?? format) === format ? format : "f32");
  }
  const countIn = (format: FloatFormat) =>
    countParameters([...formats.keys()].filter((weight) => formats.get(weight) === format));
  const format = [...new Set(formats.values())].sort((a, b) => countIn(b) - countIn(a))[0] ?? "f32";
  return { format, otherFormats: new Map([...formats].filter(([, own]) => own !== format)) };
}

const topModule = (tensorName: string) => tensorName.split(".", 1)[0];

export interface CheckpointRequest {
  modelName: string;
  architecture: ModelType;
  /** Prefixes of the graph's names. */
  unusedTensors?: string[] | undefined;
  graph: Graph;
  quantization: Quantization | undefined;
  notify(message: string): void;
}

export async function readCheckpoint(files: readonly string[], request: CheckpointRequest): Promise<Checkpoint> {
  const { modelName, architecture, quantization, notify } = request;
  const { prefixes = DEFAULT_PREFIXES, ignoredTensors = ROPE_BUFFERS } = architecture;
  const tensors = await StoredTensors.read(modelName, files);
  const asStored = matchPrefixes(tensors, prefixes);

  let { graph } = request;
  const { tiedHead } = graph;
  const embeddingName = asStored(listWeights(graph)[0]?.tensors[0] ?? "");
  if (tiedHead && !(await mergeTiedHead(tensors, embeddingName, asStored(tiedHead)))) {
    notify(`${modelName} ties its LM head in config.json, but stores a different one. The stored head is used.`);
    graph = untieHead(graph, tiedHead);
  }

  const sources: WeightSource[] = [];
  const modules = new Set([topModule(tiedHead ? asStored(tiedHead) : embeddingName)]);
  for (const weight of listWeights(graph)) {
    const stack = weight.stackedTensor && asStored(weight.stackedTensor);
    if (stack && !quantization && tensors.remaining.has(stack)) {
      sources.push(...takeStackedExperts(tensors, weight, stack));
      continue;
    }
    for (const { name, rows } of listTensors(weight)) {
      modules.add(topModule(asStored(name)));
      sources.push(takeSource(tensors, weight, { name: asStored(name), rows }, quantization));
    }
  }
  await dropZeroBiases(tensors, sources);

  // A spare tensor inside the model means that the config is wrong. One beside it, such as a value head, is harmless.
  const skipped = request.unusedTensors?.map(asStored) ?? [];
  const spare = [...tensors.remaining.values()].filter(
    ({ name }) => !ignoredTensors.test(name) && !skipped.some((prefix) => name.startsWith(prefix)),
  );
  const inside = spare.find(({ name }) => modules.has(topModule(name)));
  if (inside) {
    throw new InputError(
      `${inside.file} holds ${inside.name}, which this ${architecture.modelType} config has no place for. ${MISMATCH_FIX}`,
    );
  }
  const unused = [...new Set(spare.map(({ name }) => topModule(name)))];
  if (unused.length > 0) notify(`${modelName} also holds ${unused.join(", ")}, which text generation does not use.`);
  return { graph, quantization, sources, ...findFormats(sources) };
}
