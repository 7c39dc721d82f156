import { type Command, InvalidArgumentError } from "commander";
import { exitingWith } from "./exit.ts";
import { copyFlags, refuseFlags } from "./flags/command.ts";
import { addEngineFlags } from "./flags/engine.ts";
import type { FitFlags } from "./run/fit.ts";

const EXAMPLES = `
Examples:
  llmbench doctor
  llmbench doctor meta-llama/Llama-3.1-70B --memory 80GB --tp 4 --quant-policy 8 --session-len 131072`;

function parseMemorySize(text: string): number {
  const [, amount, prefix = "", binary] = /^(\d+(?:\.\d+)?) ?([mgt])(i?)b?$/i.exec(text.trim()) ?? [];
  if (!(Number(amount) > 0))
    throw new InvalidArgumentError("It must be a size with its unit, such as 24GB, 24GiB or 81559MiB.");
  return Number(amount) * (binary ? 1024 : 1000) ** (2 + "mgt".indexOf(prefix.toLowerCase()));
}

export function addDoctorCommand(program: Command): void {
  const command = program
    .command("doctor")
    .description("Check the installation, or say whether a model will fit")
    .argument("[model]", "a Hugging Face folder, a hub id or a config.json, to plan from its config alone")
    .option(
      "--memory <size>",
      "each GPU's memory, or the machine's with --backend cpu (default: what is here)",
      parseMemorySize,
    )
    .addHelpText("after", EXAMPLES);
  const planFlags = ["--memory", ...copyFlags(command, addEngineFlags)];
  command.action(
    exitingWith(async (model: string | undefined, flags: FitFlags) => {
      if (model !== undefined) return (await import("./run/fit.ts")).runFit(model, flags);
      refuseFlags(command, planFlags, "is for planning a model. Name one: llmbench doctor MODEL");
      return (await import("./run/doctor.ts")).runDoctor();
    }),
  );
}
