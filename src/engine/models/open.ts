import { existsSync } from "node:fs";
import { basename, join } from "node:path";
import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { notify } from "../options.ts";
import type { PipelineOptions } from "../types.ts";
import { type CheckpointRequest, readCheckpoint } from "./checkpoint.ts";
import { Config } from "./config.ts";
import { listOperands, listWeights, sumSizes } from "./graph.ts";
import { locate, NAME_A_MODEL, refuseRevision } from "./locate.ts";
import { readQuantization } from "./quantization-config.ts";
import { isFile, readBytes, readJsonObject } from "./read-file.ts";
import { buildGraph, isVisionModel } from "./registry.ts";
import type { Source } from "./source.ts";
import { fetchTokenizerFiles, hasTokenizer } from "./tokenizer-files.ts";
import type { Checkpoint, FloatFormat, Model } from "./types.ts";
import { explainMissing, findWeightFiles } from "./weight-files.ts";

const MODELOPT_FILE = "hf_quant_config.json";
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
    throw new InputError(`${path} is not a model's config, which names a model_type. ${NAME_A_MODEL}`);
  }
  return Config.read(path);
}

/** Beside `config.json` it has its usual name, and beside `NAME.json` it is `NAME.hf_quant_config.json`. */
async function readLoneModelOptFile(configPath: string): Promise<Config | undefined> {
  const path = configPath.replace(basename(configPath) === "config.json" ? /config\.json$/ : /json$/i, MODELOPT_FILE);
  return isFile(path) ? Config.read(path) : undefined;
}

/** A ModelOpt file stands for the config that it belongs to. */
function findConfigBeside(modelOptPath: string): string {
  const path = modelOptPath.replace(MODELOPT_FILE, basename(modelOptPath) === MODELOPT_FILE ? "config.json" : "json");
  if (isFile(path)) return path;
  throw new InputError(
    `${modelOptPath} only says how a model is quantized. Give the model's config.json, with this beside it.`,
  );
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

/** transformers 5 saves the image processor's settings inside the processor's, and older versions beside them. */
async function fetchProcessorConfig(source: Source, { dummyWeights }: OpenOptions): Promise<Config> {
  const [outerFile, ownFile] = ["processor_config.json", "preprocessor_config.json"];
  const read = async (file: string) => {
    if (!(await source.has(file))) return undefined;
    await source.fetch([file]);
    return readJsonObject(join(source.folder, file));
  };
  const { image_processor: nested, ...outer } = (await read(outerFile)) ?? {};
  const own = isObject(nested) ? nested : await read(ownFile);
  if (!own && !dummyWeights) {
    throw new InputError(
      `${source.name} has no ${ownFile}, which says how to prepare its images. Copy it from the model that this was made from.`,
    );
  }
  return new Config({ ...outer, ...own }, join(source.folder, isObject(nested) ? outerFile : ownFile));
}

/** Dummy weights take the format that the config declares. gpt-oss declares none, but no quantized model is in f32. */
function readDeclaredFormat(outer: Config, isQuantized: boolean): FloatFormat {
  const config = outer.has("dtype") || outer.has("torch_dtype") ? outer : outer.sectionOrEmpty("text_config");
  const key = config.has("dtype") ? "dtype" : "torch_dtype";
  const format = DTYPES.get(config.text(key, isQuantized ? "bfloat16" : "float32"));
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
  if (isLoneConfig && name.endsWith(MODELOPT_FILE)) return openModel(findConfigBeside(name), options);
  if (isLoneConfig) refuseRevision(name, options);
  const source = isLoneConfig ? undefined : await locate(name, options);
  const config = source ? await requireConfig(source) : await readLoneConfig(name);
  const processorConfig =
    source && isVisionModel(config) ? await fetchProcessorConfig(source, options) : new Config({}, name);
  const { architecture, graph, vision, unusedTensors } = buildGraph(config, processorConfig);
  const modelOptFile = source ? await fetchConfig(source, MODELOPT_FILE) : await readLoneModelOptFile(name);
  const quantization = readQuantization(config, graph, { modelOptFile, prefixes: architecture.prefixes });
  const request = {
    modelName: name,
    architecture,
    graph,
    quantization,
    unusedTensors,
    notify: (text: string) => notify(options, text),
  };
  const checkpoint =
    source && !options.dummyWeights
      ? await prepareCheckpoint(source, request)
      : downloaded({ graph, quantization, format: readDeclaredFormat(config, quantization !== undefined) });

  const generationConfig = source && (await fetchConfig(source, "generation_config.json"));
  const listEosIds = (file: Config | undefined) => file?.tokenIds("eos_token_id") ?? [];
  const declaredIds = [config, generationConfig].flatMap(listEosIds);
  // A vision model's decoder may still name the EOS of the text model that it was made from.
  const eosTokenIds = new Set(declaredIds.length > 0 ? declaredIds : listEosIds(config.section("text_config")));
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
    suppressedTokenIds: generationConfig?.tokenIds("suppress_tokens").filter((id) => id < graph.vocabSize) ?? [],
    generationConfig,
    vision,
    processorConfig,
    tokenizerFolder: options.skipTokenizer ? undefined : await findTokenizer(name, source, options),
    ...checkpoint,
  };
}
