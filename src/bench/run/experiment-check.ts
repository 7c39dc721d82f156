// Opens an experiment's datasets and plans its loads with no server, so that a mistake shows before the first one starts.

import { statSync } from "node:fs";
import { InputError } from "../../errors.ts";
import type { Api } from "../apis.ts";
import { promptFormOf } from "../apis.ts";
import { apisNamedBy, type Dataset } from "../datasets/dataset.ts";
import type { ReadingOptions } from "../datasets/source.ts";
import { namesServer } from "../server-name.ts";
import { chooseRequestCount } from "./load-plan.ts";
import type { Monitor } from "./monitor.ts";
import { DEFAULT_SERVER_CONCURRENCY, type RunOptions, type ServerBenchmarkOptions } from "./options.ts";
import { pickDatasetOptions, planRun } from "./run.ts";
import { openPrompts } from "./server.ts";
import type { fetchTokenizer } from "./tokenizer.ts";
import { checkVerifyOptions } from "./verify/open-reference.ts";

type Options = RunOptions & ServerBenchmarkOptions;

/** A server's API is not known until it answers, so a plan is refused only if it fails for each of these. */
const LIKELY_APIS: Api[] = ["chat", "completions", "embeddings"];

function remember<T>(memory: Map<string, T>, facts: unknown, make: () => T): T {
  const key = JSON.stringify(facts);
  if (!memory.has(key)) memory.set(key, make());
  return memory.get(key) as T;
}

/** Many cells share a dataset, a tokenizer or a plan, and each is checked once. */
export class WorkloadChecker {
  readonly #monitor: Monitor;
  readonly #datasets = new Map<string, Promise<Dataset>>();
  readonly #tokenizers = new Map<string, ReturnType<typeof fetchTokenizer>>();
  readonly #references = new Map<string, Promise<unknown>>();
  readonly #plans = new Map<string, Promise<unknown>>();

  constructor(monitor: Monitor) {
    // The runs will give these warnings, for the API that they really use.
    this.#monitor = { ...monitor, warnOnce() {} };
  }

  open(options: Options): Promise<Dataset> {
    const { dataset, prompt, column, imageDir, timeUnit, maxTokens } = options;
    const reading: Record<keyof ReadingOptions, unknown> = {
      column,
      imageDir,
      timeUnit,
      maxTokens: maxTokens !== undefined,
    };
    if (dataset === "-" || (dataset && statSync(dataset, { throwIfNoEntry: false })?.isFIFO()))
      throw new InputError(
        "--dataset can't be a pipe, since a resumed experiment must read it again. Save it to a file.",
      );
    return remember(this.#datasets, [dataset, prompt, reading], () => openPrompts(options, this.#monitor));
  }

  /** A model's config is read. A reference server is not asked until a run needs it. */
  async checkReference(options: Options): Promise<void> {
    checkVerifyOptions(options);
    const { verify } = options;
    if (verify === undefined || namesServer(verify)) return;
    const { readModel } = await import("./verify/local-reference.ts");
    await remember(this.#references, verify, () => readModel(verify, this.#monitor)).catch((error) => {
      throw new InputError(`--verify can't be opened. ${error.message}`);
    });
  }

  async plan(dataset: Dataset, options: Options): Promise<void> {
    const { url, label, model, apiKey, header, tokenizer: name, ...facts } = options;
    const fetch = async () => (await import("./tokenizer.ts")).fetchTokenizer(name as string, this.#monitor);
    const tokenizer = await (name === undefined ? undefined : remember(this.#tokenizers, name, fetch))?.catch(
      (error) => {
        throw new InputError(`--tokenizer can't be opened. ${error.message}`);
      },
    );
    const planFor = (api: Api) => {
      const workloadOptions = () => ({
        ...pickDatasetOptions(options),
        form: promptFormOf(api),
        api,
        inputsPerRequest: options.inputsPerRequest,
        remote: true,
        tokenizer,
        defaultCount: chooseRequestCount(options),
      });
      return planRun(
        { dataset, defaultConcurrency: DEFAULT_SERVER_CONCURRENCY, workloadOptions },
        options,
        this.#monitor,
      );
    };
    await remember(this.#plans, [name, facts], async () => {
      const errors = [];
      for (const api of new Set([...apisNamedBy(dataset), ...LIKELY_APIS])) {
        try {
          await planFor(api);
          return;
        } catch (error) {
          errors.push(error);
        }
      }
      throw errors[0];
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const opened of await Promise.allSettled(this.#tokenizers.values()))
      if (opened.status === "fulfilled") await opened.value.close();
  }
}
