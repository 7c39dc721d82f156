import { existsSync } from "node:fs";
import { readdir } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { optionName } from "../options.ts";
import { HubSource } from "./hub/hub-source.ts";
import { isFile } from "./read-file.ts";
import type { HubOptions, Source } from "./source.ts";

const HUB_ID = /^(?!.*(--|\.\.))(\w[\w.-]*\/)?\w[\w.-]*$/;
const DATASET_NAME = /^random:|\.(jsonl?|csv|txt|xlsx)$/i;

export const NAME_A_MODEL = "Give a model's folder, or a hub id in the form owner/name.";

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
  if (/\.json$/i.test(name)) return `${NAME_A_MODEL} A config file alone needs --dummy-weights.`;
  return NAME_A_MODEL;
}

export function refuseRevision(path: string, { revision }: HubOptions): void {
  if (revision === undefined) return;
  throw new InputError(`${optionName("revision")} is for a hub id, but ${path} is on this disk. Leave it out.`);
}

/** A folder wins over a hub id of the same name. */
export async function locate(name: string, options: HubOptions): Promise<Source> {
  if (isFile(name)) throw new InputError(`${name} is a file, not a model. ${fileAdvice(name)}`);
  if (existsSync(name)) {
    refuseRevision(name, options);
    return folderSource(name);
  }
  if (DATASET_NAME.test(name)) throw new InputError(`${name} looks like a dataset, not a model. ${NAME_A_MODEL}`);
  if (!HUB_ID.test(name)) {
    throw new InputError(`There is no folder "${name}". ${NAME_A_MODEL}`);
  }
  return HubSource.open(name, options);
}
