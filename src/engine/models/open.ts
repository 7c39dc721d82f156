import { existsSync } from "node:fs";
import { join } from "node:path";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { readCheckpoint } from "./checkpoint.ts";
import { Config } from "./config.ts";
import { type Description, declaredFormat, describeModel } from "./describe.ts";
import { DATASET_HINT, isFile, locate } from "./locate.ts";
import { readBytes } from "./read-file.ts";
import type { Source } from "./source.ts";
import { fetchTokenizerFiles, hasTokenizer } from "./tokenizer-files.ts";
import type { Model, Weights } from "./types.ts";
import { explainMissing, findWeightFiles } from "./weight-files.ts";

const LARGEST_CONFIG_BYTES = 1 << 20;

interface OpenOptions {
  tokenizer?: string | undefined;
  dummyWeights?: boolean | undefined;
  skipTokenizer?: boolean;
  onProgress?: ProgressListener | undefined;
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

type WeightSupply = Pick<Model, "weightsAtHand" | "fetchWeights">;

const atHand = (weights: Weights): WeightSupply => ({ weightsAtHand: true, fetchWeights: async () => weights });

/** Checks weights that are on disk now, and leaves the download of others for later. */
async function prepareWeights(source: Source, description: Description): Promise<WeightSupply> {
  const files = await findWeightFiles(source);
  const paths = files.map((file) => join(source.folder, file));
  const read = () => readCheckpoint(source.name, paths, description);
  if (paths.every((path) => existsSync(path))) return atHand(await read());
  return { weightsAtHand: false, fetchWeights: () => source.fetch(files).then(read) };
}

async function findTokenizer(source: Source | undefined, options: OpenOptions): Promise<string | undefined> {
  if (options.tokenizer !== undefined) return fetchTokenizerFiles(await locate(options.tokenizer, options.onProgress));
  if (!source || (options.dummyWeights && !(await hasTokenizer(source)))) return undefined;
  return fetchTokenizerFiles(source);
}

/** Opens a folder, a hub id or, for dummy weights, a config file. Whatever can be refused is, before a large download. */
export async function openModel(name: string, options: OpenOptions = {}): Promise<Model> {
  const isLoneConfig = options.dummyWeights && /\.json$/i.test(name) && isFile(name);
  const source = isLoneConfig ? undefined : await locate(name, options.onProgress);
  const config = source ? await requireConfig(source) : await readLoneConfig(name);
  const description = describeModel(config);
  const weights =
    source && !options.dummyWeights
      ? await prepareWeights(source, description)
      : atHand({ kind: "dummy", format: declaredFormat(config) });

  const generationConfig = source && (await fetchConfig(source, "generation_config.json"));
  const eosTokenIds = new Set([config, generationConfig].flatMap((file) => file?.tokenIds("eos_token_id") ?? []));
  const { spec, maxPositions, architecture } = description;
  return {
    name,
    architecture: architecture.modelType,
    spec,
    maxPositions,
    // Shrunken models keep their parent's EOS, which they can never produce.
    eosTokenIds: [...eosTokenIds].filter((id) => id < spec.vocabSize),
    generationConfig,
    tokenizerFolder: options.skipTokenizer ? undefined : await findTokenizer(source, options),
    ...weights,
  };
}
