import { basename, join } from "node:path";
import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { readJsonObject } from "./read-file.ts";
import type { Source } from "./source.ts";

const SINGLE_FILE = "model.safetensors";
const INDEX_FILE = "model.safetensors.index.json";

/** Why a model lacks the file `wanted`, judging by what it has instead. */
export async function explainMissing(source: Source, wanted: string, fix: string): Promise<InputError> {
  const files = await source.list();
  const holds = (pattern: RegExp) => files.some((file) => pattern.test(file));
  if (!holds(/\.safetensors$/) && holds(/\.gguf$/i)) {
    return new InputError(
      `${source.name} has only GGUF weights, which are not supported. Use the safetensors model that they were made from.`,
    );
  }
  if (!holds(/\.safetensors$/) && holds(/^(pytorch_model.*\.bin|.*\.pth)$/)) {
    return new InputError(
      `${source.name} has only PyTorch .bin or .pth weights, which are not supported. ` +
        "Convert them to safetensors with transformers' save_pretrained.",
    );
  }
  if (holds(/^adapter_config\.json$/)) {
    return new InputError(`${source.name} is an adapter, not a whole model. Merge it into its base model first.`);
  }
  return new InputError(`${source.name} has no ${wanted}. ${fix}`);
}

async function readShardNames(indexPath: string): Promise<string[]> {
  const { weight_map: weightMap } = await readJsonObject(indexPath);
  const shards = isObject(weightMap) ? [...new Set(Object.values(weightMap))] : [];
  const isPlainName = (shard: unknown): shard is string => typeof shard === "string" && basename(shard) === shard;
  if (shards.length === 0 || !shards.every(isPlainName)) {
    throw new InputError(`${indexPath} must have a weight_map that names files of its own folder. Download it again.`);
  }
  return shards.sort();
}

/** The names of the model's safetensors files, all known to exist. It fetches only the index. */
export async function findWeightFiles(source: Source): Promise<string[]> {
  if (await source.has(SINGLE_FILE)) return [SINGLE_FILE];
  if (!(await source.has(INDEX_FILE))) {
    const fix = "Download the weights, or pass --dummy-weights to measure speed without them.";
    throw await explainMissing(source, `${SINGLE_FILE} or ${INDEX_FILE}`, fix);
  }
  await source.fetch([INDEX_FILE]);
  const shards = await readShardNames(join(source.folder, INDEX_FILE));
  for (const shard of shards) {
    if (!(await source.has(shard))) {
      throw new InputError(`${source.name} lacks the shard ${shard}, which ${INDEX_FILE} names. Download it again.`);
    }
  }
  return shards;
}
