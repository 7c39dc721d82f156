import type { Command } from "commander";
import { share, unavailable } from "./values.ts";

export interface ResultFlags {
  csv: string;
  append?: boolean;
  json?: string;
  records?: string;
  maxErrorRate: number;
  strict?: boolean;
}

export function addResultFlags(command: Command, defaultCsv: string): void {
  command
    .optionsGroup("Results:")
    .option("--csv <file>", "a header and one row for the run", defaultCsv)
    .option("--append", "add the row to the CSV in place of replacing it")
    .option("--json <file>", "every figure, with the settings and the environment")
    .option("--records <file>", "JSON Lines, one record a request, written as the run goes")
    .option("--max-error-rate <share>", "share of requests that may fail before the run is invalid", share, 0)
    .option("--strict", "exit 1 on a suspect run too")
    .addOption(unavailable("--html <file>", "HTML reports"));
}
