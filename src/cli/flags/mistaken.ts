// Flags that people bring from a sister command or from another tool. Commander would suggest a flag that is merely spelt alike.
import { type Command, Option } from "commander";
import { InputError } from "../../errors.ts";
import { PEER_FLAGS } from "./peers.ts";

const USE_SLO = "Limits on latency are --slo here, as in --slo ttft:500,tpot:50.";
const modelIn = (usage: string) => `The model is an argument: llmbench ${usage}`;

const ADVICE: Record<string, Record<string, string>> = {
  throughput: {
    "--url": "It runs a model in this process. To load a server: llmbench stress --url URL",
    "--model": modelIn("throughput DATASET MODEL"),
    "--dataset": "The dataset is an argument: llmbench throughput DATASET MODEL",
    "--limit": USE_SLO,
  },
  stress: { "--limit": USE_SLO },
  report: { "--limit": USE_SLO },
  sweep: { "--limit": USE_SLO },
  compare: {
    "--slo": "Limits are --limit here, as in --limit ttft.p99:500.",
    "--url": "The servers are arguments: llmbench compare URL URL",
  },
  generate: {
    "--model": modelIn("generate MODEL PROMPT"),
    "--prompt": "The prompt is an argument: llmbench generate MODEL PROMPT",
  },
  serve: { "--model": modelIn("serve MODEL") },
  dataset: { "--dataset": "The file is an argument: llmbench dataset FILE" },
  doctor: { "--model": modelIn("doctor MODEL") },
};

/** The commands that load a server, as the other tools do. */
const LOAD_COMMANDS = ["stress", "sweep", "compare"];

/** `args` are the command line's words, so that one message can translate all of them. */
export function adviseOnMistakenFlags(command: Command, args: string[]): void {
  const own = new Set(command.options.map(({ long }) => long));
  const all = { ...(LOAD_COMMANDS.includes(command.name()) && PEER_FLAGS), ...ADVICE[command.name()] };
  const advice = new Map(Object.entries(all).filter(([flag]) => !own.has(flag)));
  for (const flag of advice.keys()) {
    const option = new Option(`${flag} [value]`).hideHelp();
    command.addOption(option).on(`option:${option.name()}`, () => {
      const given = new Set([flag, ...args.map((arg) => arg.replace(/=.*/s, "")).filter((arg) => advice.has(arg))]);
      throw new InputError(
        [...given].map((each) => `${command.name()} has no ${each}. ${advice.get(each)}`).join("\n"),
      );
    });
  }
}
