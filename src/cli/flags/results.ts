import type { Command } from "commander";
import type { FigureOptions } from "../../bench/report/figures.ts";
import { DEFAULT_SLOW_AFTER_MS, type Slo } from "../../bench/report/objectives.ts";
import { slo } from "./slo.ts";
import { numberWhere, share, unavailable } from "./values.ts";

export interface ResultFlags {
  csv: string;
  append?: boolean;
  json?: string;
  records?: string;
  maxErrorRate: number;
  strict?: boolean;
  slo?: Slo;
  slowAfter: number;
  runs?: number;
}

export function figureOptionsOf({ slo, slowAfter }: Pick<ResultFlags, "slo" | "slowAfter">): FigureOptions {
  return { slo, slowAfterMs: 1000 * slowAfter };
}

export function addResultFlags(command: Command, defaultCsv: string): void {
  command
    .optionsGroup("Results:")
    .option("--csv <file>", "a header and one row for the run", defaultCsv)
    .option("--append", "add the row to the CSV in place of replacing it")
    .option("--json <file>", "every figure, with the settings and the environment")
    .option("--records <file>", "JSON Lines, one record a request, written as the run goes")
    .option("--slo <limits>", "report goodput under limits in ms, like ttft:500,tpot:50,e2e:10s", slo)
    .option(
      "--slow-after <seconds>",
      "count longer requests as slow",
      numberWhere("seconds, above 0", (value) => value > 0),
      DEFAULT_SLOW_AFTER_MS / 1000,
    )
    .option("--max-error-rate <share>", "share of requests that may fail before the run is invalid", share, 0)
    .option("--strict", "exit 1 on a suspect run too")
    .addOption(unavailable("--html <file>", "HTML reports"));
}
