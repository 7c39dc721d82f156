// Only repeats of one run may be pooled. Runs that differ in server, model, label, workload or load stand side by side.
import { isDeepStrictEqual } from "node:util";
import { describeLoadPattern } from "../load-words.ts";
import { labelOf } from "../report/labels.ts";
import { counted } from "../words.ts";
import type { JsonResult } from "./run-result.ts";

export interface RunGroup {
  /** What tells it from the other groups. */
  name: string;
  /** Indices into the list of all runs. */
  runs: number[];
}

export type Facts = Record<string, unknown>;

/** These do not change what is measured, or they follow the machine's free memory. */
const INCIDENTAL = [
  "workers",
  "timeoutS",
  "headerNames",
  "maxErrorRate",
  "repeatedPrompts",
  "multiTurn",
  "blockCount",
  "memoryBytes",
];
/** These are absent from a run that did not set them, which is a difference from one that did. */
const OPTIONAL = [
  "temperature",
  "topK",
  "topP",
  "responseFormat",
  "thinkTimeS",
  "maxThinkTimeS",
  "cancelRate",
  "column",
  "turns",
  "inputsPerRequest",
  "speed",
  "sliced",
];
const UNSET = Object.fromEntries(OPTIONAL.map((key) => [key, null]));
/** A name is made of the first facts that differ. These need no key to be understood. */
const PLAIN_FACTS = ["label", "protocol", "url", "model", "dataset", "load"];

/** What is known of a run before its metrics are. */
export type RunSetup = Pick<JsonResult, "run" | "settings" | "environment" | "engine">;

/** Everything that could make one run differ from another. */
export function listFacts({ run, settings: all, environment, engine }: RunSetup): Facts {
  const { label: _label, workload: _workload, load: _load, url, model, dataset, multiTurn, ...rest } = all;
  const settings = Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== undefined));
  const load = describeLoadPattern(run.load, multiTurn === true);
  const { concurrency, workload } = run;
  const facts = {
    label: labelOf(all),
    url,
    model,
    dataset,
    load,
    concurrency,
    ...UNSET,
    ...settings,
    ...engine?.info,
    ...environment,
    workload,
  };
  return Object.fromEntries(
    Object.entries(facts).filter(([key, value]) => value !== undefined && !INCIDENTAL.includes(key)),
  );
}

/** A run that was cut off lacks the facts of its closing, and is judged by the rest. */
function areRepeats(one: Facts, other: Facts): boolean {
  const keys = ["url", "model", ...Object.keys(one).filter((key) => key in other)];
  return keys.every((key) => isDeepStrictEqual(one[key], other[key]));
}

function spellFact(key: string, value: unknown): string {
  if (value === undefined) return "";
  if (key === "numPrompts") return value ? counted(value as number, "request") : "";
  if (key === "durationS") return value ? `for ${value} s` : "";
  if (value === null) return `no ${key}`;
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return PLAIN_FACTS.includes(key) ? text : `${key} ${text}`;
}

/** Names each group by its label, and by as many more facts as it takes to tell them all apart. */
function nameGroups(groups: Facts[]): string[] {
  let names = groups.map(() => "");
  for (const key of new Set([...PLAIN_FACTS, ...groups.flatMap(Object.keys)])) {
    const longer = groups.map((facts, at) => [names[at], spellFact(key, facts[key])].filter(Boolean).join(", "));
    const tellsApart = (at: number) => names.some((name, other) => name === names[at] && longer[other] !== longer[at]);
    names = names.map((name, at) => (key === "label" || tellsApart(at) ? (longer[at] as string) : name));
  }
  return names;
}

/** Groups the runs whose facts agree, in the order of each group's first. */
export function groupByFacts(facts: Facts[]): RunGroup[] {
  const groups: number[][] = [];
  for (const [at, own] of facts.entries()) {
    const group = groups.find((members) => members.every((member) => areRepeats(facts[member] as Facts, own)));
    if (group) group.push(at);
    else groups.push([at]);
  }
  const names = nameGroups(groups.map((members) => Object.assign({}, ...members.map((member) => facts[member]))));
  return groups.map((members, at) => ({ name: names[at] as string, runs: members }));
}

export function groupRepeats(runs: RunSetup[]): RunGroup[] {
  return groupByFacts(runs.map(listFacts));
}
