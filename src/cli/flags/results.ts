import type { Command } from "commander";
import { DEFAULT_SLOW_AFTER_MS } from "../../bench/report/slo.ts";
import type { JudgeOptions } from "../../bench/run/options.ts";
import { slo } from "./slo.ts";
import { seconds, share } from "./values.ts";

export interface ResultFlags extends JudgeOptions {
  csv: string;
  append?: boolean;
  json?: string;
  html?: string;
  records?: string;
  strict?: boolean;
}

/**
 * Without `defaultCsv` the command reports saved runs: it writes nothing unasked, and their own settings are the
 * defaults.
 */
export function addResultFlags(command: Command, defaultCsv?: string): void {
  const isLive = defaultCsv !== undefined;
  const orOwn = isLive ? "" : " (default: the run's own)";
  command
    .optionsGroup("Results:")
    .option("--csv <file>", "a header and one row a run", defaultCsv)
    .option("--append", "add to the CSV in place of replacing it")
    .option("--json <file>", "every metric, with the settings and the environment")
    .option("--html <file>", "a page with the findings and plots, which works offline");
  if (isLive) command.option("--records <file>", "JSON Lines, one record a request, written as the run goes");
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
    .option("--strict", "exit 1 on a suspect run too");
}
