// Which runs are of one server, of one workload, and repeats of each other.
import { describeAnswers, describeLoadPattern } from "../load-words.ts";
import type { RunIdentity } from "../record.ts";
import { type Facts, groupByFacts, listFacts, type RunGroup } from "../saved/run-groups.ts";
import type { JsonResult } from "../saved/run-result.ts";
import { grouped } from "../words.ts";
import type { OverviewRun } from "./types.ts";

/** The settings that say what is asked of a server. The fingerprint can't, because it changes with the request count. */
const WORKLOAD_FACTS = [
  "dataset",
  "maxTokens",
  "stream",
  "ignoreEos",
  "stop",
  "stopTokenIds",
  "temperature",
  "topK",
  "topP",
  "extraBody",
  "responseFormat",
  "thinkTimeS",
  "maxThinkTimeS",
  "cancelRate",
  "cacheBust",
  "maxPromptLen",
  "maxTotalLen",
];
const LOAD_FACTS = ["load", "concurrency", "durationS", "numPrompts", "shard", "warmup"];
/** Runs that differ only in these drew other prompts from one workload, and count as repeats. */
const SAMPLE_FACTS = ["seed", "workload", "shuffle"];

function pickFacts(result: JsonResult, isWanted: (key: string) => boolean): Facts {
  return Object.fromEntries(Object.entries(listFacts(result)).filter(([key]) => isWanted(key)));
}

function addressOf(url: unknown): unknown {
  return typeof url === "string" && URL.canParse(url) ? new URL(url).host : url;
}

/**
 * Any setting that is not known to be the workload's or the load's sets a server apart, and so shows in its name.
 * Each workload may use its own route of a server, so routes count only where one workload used several.
 */
export function groupByServer(runs: OverviewRun[], workloads: RunGroup[]): RunGroup[] {
  const others = [...WORKLOAD_FACTS, ...LOAD_FACTS, ...SAMPLE_FACTS, "addedFields"];
  const facts = runs.map(({ result, server, pricePerHour, gpus = result.gpu?.count }): Facts => {
    if (server !== undefined) return { label: server };
    return {
      ...pickFacts(result, (key) => !others.includes(key)),
      ...(gpus && { gpus }),
      ...(pricePerHour && { pricePerHour }),
    };
  });
  const hostOf = ({ label, url }: Facts) => JSON.stringify([label, addressOf(url)]);
  const withSeveralRoutes = new Set<string>();
  for (const workload of workloads) {
    const routes = new Map<string, unknown>();
    for (const own of workload.runs.map((at) => facts[at] as Facts)) {
      if ((routes.get(hostOf(own)) ?? own.url) !== own.url) withSeveralRoutes.add(hostOf(own));
      routes.set(hostOf(own), own.url);
    }
  }
  return groupByFacts(
    facts.map((own) =>
      withSeveralRoutes.has(hostOf(own)) ? own : { ...own, url: addressOf(own.url), protocol: undefined },
    ),
  );
}

function describeWorkload({ settings, run }: JsonResult): string {
  const { dataset = `workload ${run.workload}`, maxTokens, multiTurn, protocol } = settings;
  const task = protocol === "embeddings" || protocol === "rerank" ? protocol : undefined;
  return [task, dataset, describeAnswers(maxTokens as number), multiTurn && "in conversations"]
    .filter(Boolean)
    .join(", ");
}

export function groupByWorkload(runs: OverviewRun[]): RunGroup[] {
  return groupByFacts(
    runs.map(({ result, workload }) => {
      if (workload !== undefined) return { label: workload };
      const facts = pickFacts(result, (key) => WORKLOAD_FACTS.includes(key));
      return { label: describeWorkload(result), ...facts };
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
