// Only repeats of one run may be pooled. Runs that differ in server, model, label, workload or load stand side by side.
import { isDeepStrictEqual } from "node:util";
import { describeLoadPattern } from "../load-words.ts";
import type { Report } from "../report/report.ts";
import { grouped, groupedOrDash } from "../words.ts";
import type { SavedRun } from "./saved-run.ts";

export interface RunGroup {
  /** What tells it from the other groups. */
  name: string;
  /** Indices into the list of all runs. */
  runs: number[];
}

type Facts = Record<string, unknown>;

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
/** A name is made of the first facts that differ. These need no key to be understood. */
const PLAIN_FACTS = ["label", "url", "model", "dataset", "load"];

function listFacts({ about, identity, parts }: SavedRun): Facts {
  const { environment, engine } = parts[0]?.closing?.context ?? {};
  const { label, url, model, dataset, multiTurn, workload: _, load: __, ...settings } = about.settings;
  const load = describeLoadPattern(identity.load, multiTurn === true);
  const { concurrency, workload } = identity;
  const facts = {
    label,
    url,
    model,
    dataset,
    load,
    concurrency,
    ...settings,
    ...Object(engine).info,
    ...environment,
    workload,
  };
  return Object.fromEntries(
    Object.entries(facts).filter(([key, value]) => value !== undefined && !INCIDENTAL.includes(key)),
  );
}

/** A run that was cut off lacks the facts of its closing, and is judged by the rest. A missing label is a difference. */
function areRepeats(one: Facts, other: Facts): boolean {
  const keys = ["label", "url", "model", ...Object.keys(one).filter((key) => key in other)];
  return keys.every((key) => isDeepStrictEqual(one[key], other[key]));
}

function spellFact(key: string, value: unknown): string {
  if (value === undefined) return "";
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
  return names.map((name, at) => name || String(groups[at]?.url ?? groups[at]?.model ?? "unnamed"));
}

export function groupRepeats(runs: SavedRun[]): RunGroup[] {
  const facts = runs.map(listFacts);
  const groups: number[][] = [];
  for (const [at, own] of facts.entries()) {
    const group = groups.find((members) => members.every((member) => areRepeats(facts[member] as Facts, own)));
    if (group) group.push(at);
    else groups.push([at]);
  }
  const names = nameGroups(groups.map((members) => Object.assign({}, ...members.map((member) => facts[member]))));
  return groups.map((members, at) => ({ name: names[at] as string, runs: members }));
}

/** A group, with the report of its one run or of its runs pooled. */
export interface ReportedGroup extends RunGroup {
  report: Report;
}

/** A header row, and a row for each group that ends in its verdict. */
export function sideBySideRows(groups: ReportedGroup[]): string[][] {
  const latencies = ["TTFT", "TPOT", "E2E"].flatMap((name) => [`${name} p50 ms`, "p99"]);
  return [
    ["Side by side", "Runs", "Completed", "RPS", "Tokens/s", ...latencies, "Verdict"],
    ...groups.map(({ name, runs, report }) => [
      name,
      grouped(runs.length),
      grouped(report.requests.completed),
      groupedOrDash(report.rps, 2),
      groupedOrDash(report.outputTokensPerS),
      ...[report.ttftMs, report.tpotMs, report.e2eMs].flatMap((ms) => [groupedOrDash(ms?.p50), groupedOrDash(ms?.p99)]),
      report.verdict,
    ]),
  ];
}
