import { type Command, InvalidArgumentError, Option } from "commander";
import { DEFAULT_SLOW_AFTER_MS } from "../../bench/report/slo.ts";
import type { JudgeOptions } from "../../bench/run/options.ts";
import { withoutControls } from "../../bench/words.ts";
import { slo } from "./slo.ts";
import { seconds, share, someText } from "./values.ts";

export const DEFAULT_RESULTS_DIR = "./llmbench-results";

export interface KeepFlags {
  label?: string;
  resultsDir?: string;
  noSave?: boolean;
}

export interface FileFlags {
  csv?: string;
  append?: boolean;
  json?: string;
  html?: string;
  markdown?: string;
}

export interface ResultFlags extends JudgeOptions, KeepFlags, FileFlags {
  csv: string;
  records?: string;
  strict?: boolean;
  effectiveRps?: boolean;
}

function label(text: string): string {
  if (text.trim() !== "" && text === withoutControls(text)) return text;
  throw new InvalidArgumentError("It must be a name, on one line.");
}

export function addKeepFlags(command: Command): void {
  command
    .option("--label <name>", "the run's name in every output (default: like vllm@localhost:8000, or the model)", label)
    .option(
      "--results-dir <folder>",
      `each run's result and records get a folder here (default: ${DEFAULT_RESULTS_DIR})`,
      someText,
    )
    // To commander it would otherwise be the opposite of compare's --save, which is another matter.
    .addOption(Object.assign(new Option("--no-save", "keep nothing in --results-dir"), { negate: false }));
}

export function addFileFlags(command: Command, defaultCsv?: string): void {
  command
    .optionsGroup("Results:")
    .option("--csv <file>", "a header and one row a run", defaultCsv)
    .option("--append", "add to the CSV in place of replacing it")
    .option("--json <file>", "every metric, with the settings and the environment")
    .option("--html <file>", "a page with the findings and plots, which works offline")
    .option("--markdown <file>", "a summary for a pull request or a wiki");
}

/**
 * Without `defaultCsv` the command reports saved runs: it writes nothing unasked, and their own settings are the
 * defaults.
 */
export function addResultFlags(command: Command, defaultCsv?: string): void {
  const isLive = defaultCsv !== undefined;
  const orOwn = isLive ? "" : " (default: the run's own)";
  addFileFlags(command, defaultCsv);
  if (isLive) {
    command.option("--records <file>", "JSON Lines, one record a request, written as the run goes");
    addKeepFlags(command);
  }
  command
    .option("--slo <limits>", `report goodput under limits in ms, like ttft:500,tpot:50,e2e:10s${orOwn}`, slo)
    .option(
      "--slow-after <seconds>",
      `count longer requests as slow${orOwn}`,
      seconds,
      isLive ? DEFAULT_SLOW_AFTER_MS / 1000 : undefined,
    )
    .option(
      "--max-error-rate <share>",
      `share of requests that may fail before the run is invalid${orOwn}`,
      share,
      isLive ? 0 : undefined,
    )
    .option("--effective-rps", "also show DeepSpeed-FastGen's effective throughput")
    .option("--strict", "exit 1 on a suspect run too");
}
