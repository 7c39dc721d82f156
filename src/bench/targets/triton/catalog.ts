import { InputError } from "../../../errors.ts";
import type { ModelConfig, ModelEntry, ModelRef } from "../../../protocols/triton/wire.ts";
import { chooseModel } from "../protocol.ts";

/** What a server says of its models, over either wire. */
export interface Catalog {
  /** What the program calls itself. */
  server: string | undefined;
  version: unknown;
  /** Empty where the server keeps the list to itself. */
  list(): Promise<ModelEntry[]>;
  /** Undefined for a model that the server lacks. */
  config(model: ModelRef): Promise<ModelConfig | undefined>;
}

const generatesText = (config: ModelConfig | undefined): config is ModelConfig =>
  Array.isArray(config?.input) && config.input.some(({ name }) => name === "text_input");

/** The model that the user named, or the only one that takes text: a repository also holds the parts of an ensemble. */
export async function findModel(catalog: Catalog, asked: string | undefined, version: string): Promise<ModelConfig> {
  const name = asked ?? chooseModel(await textModels(catalog), undefined);
  const config = await catalog.config({ name, version });
  if (generatesText(config)) return { ...config, name };
  const fault = config
    ? `${name} has no input text_input`
    : `The server has no model ${name}${version && `, version ${version}`}`;
  const others = await textModels(catalog);
  throw new InputError(`${fault}. Name another with --model${others.length > 0 ? `: ${others.join(", ")}` : ""}.`);
}

async function textModels(catalog: Catalog): Promise<string[]> {
  const names = [...new Set((await catalog.list()).filter(({ state }) => state === "READY").map(({ name }) => name))];
  const configs = await Promise.all(names.map((name) => catalog.config({ name, version: "" })));
  return names.filter((_, index) => generatesText(configs[index]));
}

/** An ensemble does not always say that a part of it is decoupled. A part that can't be seen is taken to be. */
export async function canStream(catalog: Catalog, config: ModelConfig | undefined): Promise<boolean> {
  if (!config || config.model_transaction_policy?.decoupled) return true;
  for (const { model_name: name } of config.ensemble_scheduling?.step ?? []) {
    if (await canStream(catalog, await catalog.config({ name, version: "" }))) return true;
  }
  return false;
}
