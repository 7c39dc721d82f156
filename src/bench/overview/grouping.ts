// Which runs are of one server, of one workload, and repeats of each other.
import { apiOf } from "../apis.ts";
import { SAMPLING_SETTINGS } from "../compare/comparability.ts";
import { describeAnswers, describeLoadPattern } from "../load-words.ts";
import type { RunIdentity } from "../record.ts";
import { identifyServer } from "../report/labels.ts";
import { type Facts, groupByFacts, listFacts, type RunGroup } from "../saved/run-groups.ts";
import type { JsonResult } from "../saved/run-result.ts";
import { grouped } from "../words.ts";
import type { OverviewRun } from "./types.ts";

/** The settings that say what is asked of a server. The fingerprint can't, because it changes with the request count. */
const WORKLOAD_FACTS = [
  "dataset",
  "maxTokens",
  "promptHash",
  "column",
  "turns",
  "inputsPerRequest",
  "sliced",
  "stream",
  ...SAMPLING_SETTINGS,
  "thinkTimeS",
  "maxThinkTimeS",
  "cancelRate",
  "cacheBust",
  "maxPromptLen",
  "maxTotalLen",
];
/** An experiment's servers may each need their own sampling or extra fields, but must be sent the same requests. */
const NAMED_WORKLOAD_FACTS = ["dataset", "maxTokens", "promptHash", "column", "turns", "inputsPerRequest"];
const MACHINE_FACTS = ["cpu", "cores"];
const LOAD_FACTS = ["load", "concurrency", "durationS", "numPrompts", "shard", "warmup", "speed"];
/** Runs that differ only in these drew other prompts from one workload, and count as repeats. */
const SAMPLE_FACTS = ["seed", "workload", "shuffle"];

function pickFacts(result: JsonResult, isWanted: (key: string) => boolean): Facts {
  return Object.fromEntries(Object.entries(listFacts(result)).filter(([key]) => isWanted(key)));
}

function addressOf(url: unknown): unknown {
  return typeof url === "string" && URL.canParse(url) ? new URL(url).host : url;
}

/** Gives whether one workload's runs on a server had several values of `key`. */
function findVarying(facts: Facts[], workloads: RunGroup[], key: string): (own: Facts) => boolean {
  const hostOf = ({ label, url }: Facts) => JSON.stringify([label, addressOf(url)]);
  const varying = new Set<string>();
  for (const workload of workloads) {
    const seen = new Map<string, unknown>();
    for (const own of workload.runs.map((at) => facts[at] as Facts)) {
      if ((seen.get(hostOf(own)) ?? own[key]) !== own[key]) varying.add(hostOf(own));
      seen.set(hostOf(own), own[key]);
    }
  }
  return (own) => varying.has(hostOf(own));
}

/** A server's name may be in two experiments, or outlive an upgrade. A started one has a new port each time. */
function listNamedFacts({ result, server, commandHash }: OverviewRun): Facts {
  const { url, model, software, version } = identifyServer(result.settings);
  const known = Object.entries({ command: commandHash, software, version }).filter(([, value]) => value);
  return {
    label: server,
    // A URL from the environment is saved as [hidden], followed by each workload's route.
    url: commandHash ? undefined : URL.parse(url ?? "")?.host,
    model,
    ...Object.fromEntries(known),
    ...pickFacts(result, (key) => MACHINE_FACTS.includes(key)),
  };
}

/**
 * Any setting that is not known to be the workload's or the load's sets a server apart, and so shows in its name.
 * Each workload may use its own route of a server, or its own model of a named one. So those count only where one
 * workload used several. Triton's and MII's protocols always count: over gRPC they share a URL, and MII gives no version.
 */
export function groupByServer(runs: OverviewRun[], workloads: RunGroup[]): RunGroup[] {
  const others = [...WORKLOAD_FACTS, ...LOAD_FACTS, ...SAMPLE_FACTS, "addedFields"];
  const facts = runs.map((run): Facts => {
    const { result, server, pricePerHour, gpus = result.gpu?.count } = run;
    if (server !== undefined) return listNamedFacts(run);
    return {
      ...pickFacts(result, (key) => !others.includes(key)),
      ...(gpus && { gpus }),
      ...(pricePerHour && { pricePerHour }),
    };
  });
  const hasSeveralRoutes = findVarying(facts, workloads, "url");
  const hasSeveralModels = findVarying(facts, workloads, "model");
  return groupByFacts(
    facts.map((own, at) => {
      if (runs[at]?.server !== undefined) return hasSeveralModels(own) ? own : { ...own, model: undefined };
      if (hasSeveralRoutes(own)) return own;
      return { ...own, url: addressOf(own.url), protocol: apiOf(own.protocol as string) ? undefined : own.protocol };
    }),
  );
}

function describeWorkload({ settings, run }: JsonResult): string {
  const { dataset = `workload ${run.workload}`, maxTokens, multiTurn, protocol, sliced } = settings;
  const task = protocol === "embeddings" || protocol === "rerank" ? protocol : undefined;
  return [task, dataset, describeAnswers(maxTokens as number), multiTurn && "in conversations", sliced && "in slices"]
    .filter(Boolean)
    .join(", ");
}

export function groupByWorkload(runs: OverviewRun[]): RunGroup[] {
  return groupByFacts(
    runs.map(({ result, workload }) => {
      const keys = workload === undefined ? WORKLOAD_FACTS : NAMED_WORKLOAD_FACTS;
      return { label: workload ?? describeWorkload(result), ...pickFacts(result, (key) => keys.includes(key)) };
    }),
  );
}

function describeLoad({ run: { load, concurrency }, settings }: JsonResult): string {
  if (load.kind === "concurrency") return `concurrency ${grouped(concurrency)}`;
  return describeLoadPattern(load, settings.multiTurn).replace(" (Poisson)", "");
}

export function levelOf({ load, concurrency }: RunIdentity): number {
  return load.kind === "rate" ? load.perS : concurrency;
}

/** Of runs of one server and one workload. */
export function groupByLoad(runs: OverviewRun[]): RunGroup[] {
  return groupByFacts(
    runs.map(({ result, load = describeLoad(result) }) => ({
      label: load,
      ...pickFacts(result, (key) => LOAD_FACTS.includes(key)),
    })),
  );
}
