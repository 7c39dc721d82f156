// Matches a checkpoint's tensors with a graph's weights, one to one.
import { InputError } from "../../errors.ts";
import type { ModelType } from "./architectures/architecture.ts";
import { countParameters, type Graph, isVector, listWeights, untieHead, type Weight } from "./graph.ts";
import type { Quantization, Scheme } from "./quantization.ts";
import { UNUSED_SCALES } from "./quantized-tensors.ts";
import { haveSameBytes, MISMATCH_FIX, readFirstBytes, StoredTensors } from "./stored-tensors.ts";
import type { Checkpoint, FloatFormat, WeightSource } from "./types.ts";
import { takeSources } from "./weight-sources.ts";

const ROPE_BUFFERS = /\.rotary_(pos_)?emb\.inv_freq$/;
const DEFAULT_PREFIXES = { "model.": ["model.", ""] };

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

/** AutoGPTQ saved a bias of zeros with every matrix, and compressed-tensors a zero point with symmetric ones. */
async function dropZeros({ remaining }: StoredTensors, sources: WeightSource[]): Promise<void> {
  for (const source of sources) {
    if (!("quantized" in source)) continue;
    const name = source.quantized.codes.name
      .replace(/\.qweight$/, ".bias")
      .replace(/\.weight(_packed)?$/, ".weight_zero_point");
    const spare = remaining.get(name);
    if (spare && (await readFirstBytes(spare, 1 << 20)).every((byte) => byte === 0)) remaining.delete(name);
  }
}

/** Each weight's schemes as its tensors have them. These replace the ones that the config implied. */
function findSchemes(sources: WeightSource[]): Quantization["schemes"] {
  const distinct = new Map<Weight, Map<string, Scheme | undefined>>();
  for (const source of sources) {
    const scheme = "quantized" in source ? source.quantized.scheme : undefined;
    distinct.set(source.weight, (distinct.get(source.weight) ?? new Map()).set(JSON.stringify(scheme), scheme));
  }
  const schemes = [...distinct].map(([weight, parts]) => [weight, [...parts.values()]] as const);
  return new Map(schemes.filter(([, parts]) => parts.some(Boolean)).map(([weight, parts]) => [weight, [...parts]]));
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

  const weights = listWeights(graph);
  const sources = weights.flatMap((weight) => takeSources(tensors, weight, asStored, quantization));
  await dropZeros(tensors, sources);
  const names = [tiedHead ?? [], ...weights.map((weight) => weight.tensors)].flat();
  const modules = new Set(names.map((name) => topModule(asStored(name))));

  // A spare tensor inside the model means that the config is wrong. One beside it, such as a value head, is harmless.
  const skipped = request.unusedTensors?.map(asStored) ?? [];
  const spare = [...tensors.remaining.values()].filter(
    ({ name }) =>
      !ignoredTensors.test(name) &&
      !(quantization && UNUSED_SCALES.test(name)) &&
      !skipped.some((prefix) => name.startsWith(prefix)),
  );
  const inside = spare.find(({ name }) => modules.has(topModule(name)));
  if (inside) {
    throw new InputError(
      `${inside.file} holds ${inside.name}, which this ${architecture.modelType} config has no place for. ${MISMATCH_FIX}`,
    );
  }
  const unused = [...new Set(spare.map(({ name }) => topModule(name)))];
  if (unused.length > 0) notify(`${modelName} also holds ${unused.join(", ")}, which text generation does not use.`);
  return {
    graph,
    quantization: quantization && { ...quantization, schemes: findSchemes(sources) },
    sources,
    ...findFormats(sources),
  };
}
