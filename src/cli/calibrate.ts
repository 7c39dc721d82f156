import type { Command } from "commander";
import { DEFAULT_TOKENS, MAX_TOKENS, MOCK_DEFAULTS } from "../mock/settings.ts";
import { exitingWith } from "./exit.ts";
import { concurrency, stagger, workers } from "./flags/load.ts";
import { duration, integer } from "./flags/values.ts";
import type { CalibrateFlags } from "./run/calibrate.ts";

const EXAMPLES = `
Examples:
  llmbench calibrate
  llmbench calibrate -c 1000,4000 --gap 50 --stagger 5`;

export function addCalibrateCommand(program: Command): void {
  const milliseconds = duration("ms", { max: 60_000 });
  const list = (text: string) => text.split(",").map((each) => concurrency(each.trim()));
  program
    .command("calibrate")
    .summary("Measure this client's own error, on this machine")
    .description("Run the client against a mock with known timing, and print its error at each concurrency")
    .option("-c, --concurrency <list>", "with commas between", list, [1, 10, 100, 500, 1000])
    .option("--ttft <ms>", "the mock's time to first token", milliseconds, MOCK_DEFAULTS.ttftMs)
    .option("--gap <ms>", "the mock's time between tokens", milliseconds, MOCK_DEFAULTS.gapMs)
    .option("--tokens <n>", "in each answer", integer(2, MAX_TOKENS), DEFAULT_TOKENS)
    .option("--stagger <s>", "spread the clients' starts over this long (default: all at once)", stagger)
    .option("--workers <n>", "threads that send (default: as in stress)", workers)
    .option("--json <file>", "the table, with the settings and the environment")
    .addHelpText("after", EXAMPLES)
    .action(exitingWith(async (flags: CalibrateFlags) => (await import("./run/calibrate.ts")).runCalibrate(flags)));
}
