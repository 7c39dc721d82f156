import { type Command, InvalidArgumentError } from "commander";
import { PERCENTILES } from "../bench/sweep/types.ts";
import { exitingWith } from "./exit.ts";
import { addResultFlags } from "./flags/results.ts";
import { percentile, pricePerHour } from "./flags/sweep.ts";
import { integer, someText } from "./flags/values.ts";
import type { ByLabel, ReportFlags } from "./run/report.ts";

const EXAMPLES = `
Examples:
  llmbench report llmbench-results --slo ttft:500,tpot:50 --html all.html
  llmbench report a100/ h100/ --price-per-hour a100=1.8,h100=3.2 --markdown -
  llmbench report run.jsonl --html run.html
  llmbench report run.jsonl --slo ttft:500,tpot:50
  llmbench report shard-*.jsonl --json merged.json
  llmbench report sweep.json --html sweep.html`;

/** A label may hold commas and equals signs, so an entry ends at a comma that follows its number. */
function byLabel(parse: (text: string) => number) {
  return (text: string, earlier: ByLabel = new Map()): ByLabel => {
    const values = new Map(earlier);
    for (const entry of text.split(/(?<==\s*[\d.]+\s*),/)) {
      const at = entry.lastIndexOf("=");
      const label = at < 0 ? undefined : entry.slice(0, at).trim();
      if (values.has(label)) throw new InvalidArgumentError(`It is given twice${label ? ` for ${label}` : ""}.`);
      values.set(label, parse(entry.slice(at + 1).trim()));
    }
    return values;
  };
}

export function addReportCommand(program: Command): void {
  const command = program
    .command("report")
    .summary("Set saved runs side by side, or report one again")
    .description(
      "Set saved runs side by side and say which settings are best, or report one run again, merging its shards",
    )
    .argument("<paths...>", "results, records, sweeps, comparisons or experiments; folders of them; or - for stdin")
    .addHelpText("after", EXAMPLES);
  addResultFlags(command);
  command
    .optionsGroup("Side by side:")
    .option(
      "--percentile <name>",
      `where --slo applies: ${PERCENTILES.join(", ")} (default: a sweep's own, or p99)`,
      percentile,
    )
    .option(
      "--price-per-hour <price>",
      "of one replica, like 2.5; or by label, like vllm=2.5,llama=0.8",
      byLabel(pricePerHour),
    )
    .option("--gpus <n>", "of one replica, for tokens/s per GPU; or by label, like tp2=2,tp4=4", byLabel(integer(1)))
    .option("--title <text>", "the heading of the page and the summary", someText);
  command.action(
    exitingWith(async (paths: string[], flags: ReportFlags) =>
      (await import("./run/report.ts")).runReport(paths, flags),
    ),
  );
}
