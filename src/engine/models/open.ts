import { existsSync } from "node:fs";
import { join } from "node:path";
import { InputError } from "../../errors.ts";
import { notify } from "../options.ts";
import type { PipelineOptions } from "../types.ts";
import { type CheckpointRequest, readCheckpoint } from "./checkpoint.ts";
import { Config } from "./config.ts";
import { listOperands, listWeights, sumSizes } from "./graph.ts";
import { DATASET_HINT, isFile, locate, refuseRevision } from "./locate.ts";
import { readQuantization } from "./quantization.ts";
import { readBytes } from "./read-file.ts";
import { buildGraph } from "./registry.ts";
import type { Source } from "./source.ts";
import { fetchTokenizerFiles, hasTokenizer } from "./tokenizer-files.ts";
import type { Checkpoint, FloatFormat, Model } from "./types.ts";
import { explainMissing, findWeightFiles } from "./weight-files.ts";

const LARGEST_CONFIG_BYTES = 1 << 20;

const DTYPES = new Map<string, FloatFormat>([
  ["float32", "f32"],
  ["float16", "f16"],
  ["bfloat16", "bf16"],
]);

interface OpenOptions extends PipelineOptions {
  skipTokenizer?: boolean;
}

/** The file may be a dataset of any size, given in the wrong place. */
async function readLoneConfig(path: string): Promise<Config> {
  const { bytes, fileSize } = await readBytes(path, 0, LARGEST_CONFIG_BYTES);
  if (fileSize > LARGEST_CONFIG_BYTES || !bytes.includes('"model_type"')) {
    throw new InputError(`${path} is not a model's config, which names a model_type. ${DATASET_HINT}`);
  }
  return Config.read(path);
}

async function fetchConfig(source: Source, file: string): Promise<Config | undefined> {
  if (!(await source.has(file))) return undefined;
  await source.fetch([file]);
  return Config.read(join(source.folder, file));
}

async function requireConfig(source: Source): Promise<Config> {
  const config = await fetchConfig(source, "config.json");
  if (!config) throw await explainMissing(source, "config.json", "Give a model in Hugging Face's layout.");
  return config;
}

/** Dummy weights take the format that the config declares. Real ones have their own. */
function readDeclaredFormat(config: Config): FloatFormat {
  const key = config.has("dtype") ? "dtype" : "torch_dtype";
  const format = DTYPES.get(config.text(key, "float32"));
  if (!format) throw config.refusal(key, `only ${[...DTYPES.keys()].join(", ")} are supported`);
  return format;
}

type CheckpointFetcher = Pick<Model, "isDownloaded" | "fetchCheckpoint">;

const downloaded = (checkpoint: Checkpoint): CheckpointFetcher => ({
  isDownloaded: true,
  fetchCheckpoint: async () => checkpoint,
});

/** Checks weights that are on disk now, and leaves the download of others for later. */
async function prepareCheckpoint(source: Source, request: CheckpointRequest): Promise<CheckpointFetcher> {
  const files = await findWeightFiles(source);
  const paths = files.map((file) => join(source.folder, file));
  const read = () => readCheckpoint(paths, request);
  if (paths.every((path) => existsSync(path))) return downloaded(await read());
  return { isDownloaded: false, fetchCheckpoint: () => source.fetch(files).then(read) };
}

async function findTokenizer(
  name: string,
  source: Source | undefined,
  { revision, ...options }: OpenOptions,
): Promise<string | undefined> {
  const { tokenizer } = options;
  // Another repository does not have the model's revisions.
  if (tokenizer !== undefined) {
    return fetchTokenizerFiles(tokenizer === name && source ? source : await locate(tokenizer, options));
  }
  if (!source || (options.dummyWeights && !(await hasTokenizer(source)))) return undefined;
  return fetchTokenizerFiles(source);
}

/** Opens a folder, a hub id or, for dummy weights, a config file. Whatever can be refused is, before a large download. */
export async function openModel(name: string, options: OpenOptions = {}): Promise<Model> {
  const isLoneConfig = options.dummyWeights && /\.json$/i.test(name) && isFile(name);
  if (isLoneConfig) refuseRevision(name, options);
  const source = isLoneConfig ? undefined : await locate(name, options);
  const config = source ? await requireConfig(source) : await readLoneConfig(name);
  const { architecture, graph } = buildGraph(config);
  const quantization = readQuantization(config, graph);
  const request = {
    modelName: name,
    architecture,
    graph,
    quantization,
    notify: (text: string) => notify(options, text),
  };
  const checkpoint =
    source && !options.dummyWeights
      ? await prepareCheckpoint(source, request)
      : downloaded({ graph, quantization, format: readDeclaredFormat(config) });

  const generationConfig = source && (await fetchConfig(source, "generation_config.json"));
  const eosTokenIds = new Set([config, generationConfig].flatMap((file) => file?.tokenIds("eos_token_id") ?? []));
  const ropes = listOperands(graph.ops, "rope");
  const positionTables = listWeights(graph).filter(({ role }) => role === "positions");
  return {
    name,
    architecture: architecture.modelType,
    graph,
    quantization,
    maxPositions: Math.min(
      ...ropes.map((rope) => rope.maxPositions),
      ...positionTables.map(({ rows }) => sumSizes(rows)),
    ),
    dynamicRope: ropes[0]?.dynamic,
    // Shrunken models keep their parent's EOS, which they can never produce.
    eosTokenIds: [...eosTokenIds].filter((id) => id < graph.vocabSize),
    generationConfig,
    vision: undefined,
    processorConfig: new Config({}, name),
    tokenizerFolder: options.skipTokenizer ? undefined : await findTokenizer(name, source, options),
    ...checkpoint,
  };
}
