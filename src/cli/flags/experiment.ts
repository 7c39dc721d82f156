// The flags that an experiment file may set. They are read from the `stress` command itself, so there is no second list.
import { Command, InvalidArgumentError, type Option } from "commander";
import { LRUCache } from "lru-cache";
import type { FlagInfo, FlagTable, Setting } from "../../bench/experiment/types.ts";
import type { CellOptions, FlagParser } from "../../bench/run/experiment-plan.ts";
import { messageOf } from "../../errors.ts";
import { addStressCommand } from "../stress.ts";
import { percentile, pricePerHour } from "./sweep.ts";
import { integer, seconds } from "./values.ts";

const NO_SHARDS = "An experiment runs on one machine.";
const REFUSED = new Map([
  ["records", "Every run's records are kept in the experiment's folder."],
  ["no-save", "An experiment keeps its runs, so that it can resume."],
  ["effective-rps", "Give it to llmbench report, with a run's records."],
  ["shard", NO_SHARDS],
  ["start-at", NO_SHARDS],
]);
/** Other tools' words for our keys. */
const SYNONYMS = new Map([
  ["name", "label"],
  ["cmd", "command"],
  ["args", "command"],
  ["environment", "env"],
  ["repeats", "runs"],
  ["price", "price-per-hour"],
  ["request-rate", "rate"],
  ["max-concurrency", "concurrency"],
  ["base-url", "url"],
]);
const LONGEST_KEY = 100;
/** Switches whose flag begins with `no-` can be written either way. */
const positive = (key: string) => key.replace(/^no-/, "");

function healthPath(text: string): string {
  if (/^\/\S*$/.test(text)) return text;
  throw new InvalidArgumentError("It must be a path, such as /health.");
}

const quiet = (command: Command) => command.exitOverride().configureOutput({ outputError() {}, writeErr() {} });

/** `stress`, with the keys that only an experiment has. */
function buildCommand(): Command {
  const program = new Command();
  addStressCommand(program);
  const command = quiet(program.commands[0] as Command).action(() => {});
  for (const option of command.options) option.makeOptionMandatory(false);
  return command
    .option("--percentile <name>", "", percentile)
    .option("--price-per-hour <price>", "", pricePerHour)
    .option("--port <n>", "", integer(1, 65_535))
    .option("--health <path>", "", healthPath)
    .option("--start-timeout <s>", "", seconds);
}

/** Commander keeps its search for similar names to itself, so it is given a flag that it does not know. */
function findSimilar(name: string, names: string[]): string {
  const spelt = name
    .replace(/^-+/, "")
    .replace(/(?<=[a-z])(?=[A-Z])|[_ ]/g, "-")
    .toLowerCase();
  if (spelt.length > LONGEST_KEY) return "";
  const same = [spelt, SYNONYMS.get(spelt)].find((each) => names.includes(each ?? ""));
  if (same) return ` Did you mean ${same}?`;
  const command = quiet(new Command().helpOption(false));
  for (const each of new Set(names)) if (/^[a-z]\w*(-\w+)*$/i.test(each)) command.option(`--${each}`);
  try {
    command.parse([`--${spelt}`], { from: "user" });
  } catch (error) {
    return /\n\((Did you mean .*)\)$/.exec(messageOf(error))?.[1]?.replaceAll("--", "").replace(/^/, " ") ?? "";
  }
  return "";
}

function findKind(option: Option): FlagInfo["kind"] {
  if (!option.required && !option.optional) return "switch";
  if (/<json/.test(option.flags)) return "json";
  if (option.name() === "slo") return "list";
  try {
    const once = option.parseArg?.<unknown>("1", undefined);
    if (!Array.isArray(once)) return "value";
    return (option.parseArg?.("1", once).length ?? 0) > once.length ? "repeated" : "list";
  } catch {
    return "value";
  }
}

function describeFlag(option: Option): FlagInfo {
  const kind = findKind(option);
  function check(values: string[]): string | undefined {
    if (kind === "switch") return /^(true|false)$/i.test(values.join()) ? undefined : "It must be true or false.";
    try {
      for (const value of values) option.parseArg?.(value, undefined);
    } catch (error) {
      return messageOf(error);
    }
  }
  return { name: kind === "switch" ? positive(option.name()) : option.name(), kind, check };
}

/** `commandLine` are the flags of `run` itself, which a file can't set. */
export function createFlagTable(commandLine: string[]): FlagTable & FlagParser {
  const { options } = buildCommand();
  const flags = new Map<string, FlagInfo>();
  for (const option of options) {
    if (REFUSED.has(option.name()) || commandLine.includes(option.name()) || option.name() === "label") continue;
    const flag = describeFlag(option);
    flags.set(option.name(), flag).set(flag.name, flag);
  }
  const longNames = new Set(options.map((option) => option.name()));

  // A mistake in an entry comes up again for each combination of its matrix.
  const suggestions = new LRUCache<string, string, string[]>({
    max: 1000,
    memoMethod: (_, __, { context: [name = "", ...names] }) => findSimilar(name, names),
  });
  const suggest = (name: string, names: string[]) =>
    suggestions.memo(`${name}\n${names}`, { context: [name, ...names] });

  function toArguments({ key, flag, values }: Setting): string[] {
    if (flag.kind !== "switch") return values.map((value) => `--${key}=${value}`);
    const isOn = (values.join().toLowerCase() === "true") === (key === flag.name);
    const name = isOn ? flag.name : `no-${flag.name}`;
    return longNames.has(name) ? [`--${name}`] : [];
  }

  return {
    find: (key) => flags.get(key),
    suggest,
    explainUnknown(key, others) {
      if (commandLine.includes(key)) return `${key} goes on the command line: llmbench run FILE --${key}`;
      const refusal = REFUSED.get(key);
      if (refusal) return `A file can't set ${key}. ${refusal}`;
      const long = options.find(({ short }) => short === `-${key}`)?.name();
      const advice = suggest(long ?? key, [...others, ...flags.keys()]);
      return `${key} is not a key here.${advice || ' The keys are the flags of "llmbench stress --help".'}`;
    },
    parse: (settings) => buildCommand().parse(settings.flatMap(toArguments), { from: "user" }).opts<CellOptions>(),
  };
}
