// A side of `compare --engine`. Only the engine comes from its build. This harness times both sides, and so alike.
import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { Command, CommanderError } from "commander";
import { DEFAULT_DATASET } from "../../bench/datasets/dataset.ts";
import { splitWords } from "../../bench/run/command-line.ts";
import type { Role } from "../../bench/run/compare.ts";
import { chooseRequestCount } from "../../bench/run/load-plan.ts";
import type { Monitor } from "../../bench/run/monitor.ts";
import type { DatasetOptions, LoadOptions } from "../../bench/run/options.ts";
import type { Benchmark } from "../../bench/run/run.ts";
import type { SideTarget } from "../../bench/run/sides.ts";
import type { prepareEngine } from "../../engine/loader.ts";
import { InputError, messageOf } from "../../errors.ts";
import { addEngineFlags, type EngineFlags, toPipelineOptions } from "../flags/engine.ts";

export interface EngineSideFlags extends EngineFlags, DatasetOptions, LoadOptions {
  dataset?: string;
  maxTime?: number;
  baselineFlags?: string;
  candidateFlags?: string;
}

/** Under `--max-time` both engines are loaded at once, and at the usual share the first would crowd out the second. */
const SHARED_CACHE_SHARE = 0.4;

function parseEngineFlags(text: string, flag: string): EngineFlags {
  const command = new Command()
    .helpOption(false)
    .exitOverride()
    .configureOutput({ writeErr() {} });
  addEngineFlags(command);
  try {
    return command.parse(splitWords(text, flag), { from: "user" }).opts();
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
    throw new InputError(`${flag} takes engine flags, like "--threads 4": ${error.message.replace(/^error: /, "")}`);
  }
}

/** The loader of the llmbench that is built in `folder`, or installed there. */
function findLoader(folder: string): string {
  const paths = ["", "node_modules/llmbench"].map((part) => resolve(folder, part, "dist/engine/loader.js"));
  const found = paths.find((path) => existsSync(path));
  if (found !== undefined) return found;
  const fix = existsSync(join(folder, "package.json")) ? "Run npm ci there" : "Name a checkout or an install of it";
  throw new InputError(`There is no build of llmbench in ${folder}. ${fix}.`);
}

async function importBuild(loader: string): Promise<typeof prepareEngine> {
  let prepare: typeof prepareEngine;
  try {
    prepare = (await import(pathToFileURL(loader).href)).prepareEngine;
    if (!prepare) throw new Error("it has no prepareEngine");
  } catch (error) {
    throw new InputError(
      `${loader} can't be loaded: ${messageOf(error)}. Build it again, or compare the builds as servers.`,
    );
  }
  return async (model, options) => {
    // An older build refuses an option that it does not know, even one with no value.
    const given = Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined));
    return prepare(model, given).catch((error) => {
      // That build has its own class of that name.
      throw error?.constructor?.name === InputError.name ? new InputError(error.message) : error;
    });
  };
}

/** `build` is a checkout or an install of llmbench. The default is this one. */
export function engineOf(role: Role, build: string | undefined, model: string, flags: EngineSideFlags): SideTarget {
  const loader = build === undefined ? undefined : findLoader(build);
  const own = flags[`${role}Flags`];
  const isSliced = flags.maxTime !== undefined;
  const given = { ...flags, ...parseEngineFlags(own ?? "", `--${role}-flags`) };
  const engine = toPipelineOptions({
    maxBatchSize: flags.concurrency,
    ...(isSliced && given.cacheBlocks === undefined && { cacheMaxEntryCount: SHARED_CACHE_SHARE }),
    ...given,
  });
  const options = { ...flags, dataset: flags.dataset ?? DEFAULT_DATASET, reusesRecords: isSliced };

  async function open(monitor: Monitor): Promise<Benchmark> {
    const { openEngineBenchmark } = await import("../../bench/run/engine.ts");
    const prepare = loader === undefined ? undefined : await importBuild(loader);
    const benchmark = await openEngineBenchmark(model, engine, options, monitor, prepare);
    return {
      ...benchmark,
      workloadOptions: (load) => ({ ...benchmark.workloadOptions(load), defaultCount: chooseRequestCount(load) }),
    };
  }
  return {
    name: [`${model} on ${build === undefined ? "this build" : `the build in ${build}`}`, own]
      .filter(Boolean)
      .join(", "),
    open,
  };
}
