import { existsSync, statSync } from "node:fs";
import { readdir } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { optionName } from "../options.ts";
import { HubSource } from "./hub/hub-source.ts";
import type { HubOptions, Source } from "./source.ts";

const HUB_ID = /^(?!.*(--|\.\.))(\w[\w.-]*\/)?\w[\w.-]*$/;
const DATASET_NAME = /^random:|\.(jsonl?|csv|txt|xlsx)$/i;

export const DATASET_HINT = "If it is the dataset, swap the arguments: the dataset comes first, then the model.";

export function isFile(path: string): boolean {
  return existsSync(path) && !statSync(path).isDirectory();
}

export function folderSource(name: string): Source {
  const folder = resolve(name);
  return {
    name,
    folder,
    has: async (file) => existsSync(join(folder, file)),
    list: () =>
      readdir(folder).catch((error) => Promise.reject(new InputError(`Cannot read ${name}: ${messageOf(error)}`))),
    fetch: async () => {},
  };
}

function fileAdvice(name: string): string {
  if (/\.gguf$/i.test(name)) return "GGUF is not supported; use the model's safetensors release.";
  if (/\.safetensors$|(^|\/)(config|tokenizer)\.json$/.test(name)) return `Give its folder, ${dirname(name)}.`;
  if (/\.json$/i.test(name)) return `${DATASET_HINT} A config file alone needs --dummy-weights.`;
  return DATASET_HINT;
}

export function refuseRevision(path: string, { revision }: HubOptions): void {
  if (revision === undefined) return;
  throw new InputError(`${optionName("revision")} is for a hub id, but ${path} is on this disk. Leave it out.`);
}

/** A folder wins over a hub id of the same name. */
export async function locate(name: string, options: HubOptions): Promise<Source> {
  if (isFile(name)) throw new InputError(`${name} is a file, not a model's folder or hub id. ${fileAdvice(name)}`);
  if (existsSync(name)) {
    refuseRevision(name, options);
    return folderSource(name);
  }
  if (DATASET_NAME.test(name)) throw new InputError(`${name} is not a model's folder or hub id. ${DATASET_HINT}`);
  if (!HUB_ID.test(name)) {
    throw new InputError(`There is no folder "${name}". Give a model's folder, or a hub id in the form owner/name.`);
  }
  return HubSource.open(name, options);
}
