import type { Command } from "commander";
import { exitingWith } from "./exit.ts";
import { addResultFlags } from "./flags/results.ts";
import type { ReportFlags } from "./run/report.ts";

const EXAMPLES = `
Examples:
  llmbench report run.jsonl --html run.html
  llmbench report run.jsonl --slo ttft:500,tpot:50
  llmbench report shard-*.jsonl --json merged.json
  llmbench report sweep.json --html sweep.html`;

export function addReportCommand(program: Command): void {
  const command = program
    .command("report")
    .summary("Report again from saved records, merged")
    .description("Work out metrics and findings again from saved records, merging the shards of a run")
    .argument("<records...>", "files of --records, folders of them, or - for stdin; or a sweep's or comparison's JSON")
    .addHelpText("after", EXAMPLES);
  addResultFlags(command);
  command.action(
    exitingWith(async (paths: string[], flags: ReportFlags) =>
      (await import("./run/report.ts")).runReport(paths, flags),
    ),
  );
}
