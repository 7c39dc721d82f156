import { type Command, InvalidArgumentError } from "commander";
import type { GenerationSettings } from "../engine/types.ts";
import { exitingWith } from "./exit.ts";
import { addEngineFlags, type EngineFlags } from "./flags/engine.ts";
import { addSamplingFlags, warnOfIdleSampling } from "./flags/sampling.ts";
import { anyNumber, collected, integer, numberWhere, seed, share } from "./flags/values.ts";

export interface GenerateFlags extends EngineFlags, Omit<GenerationSettings, "stopTokenIds"> {
  raw?: boolean;
  json?: string;
  stopTokenId?: number[];
}

const EXAMPLES = `
Examples:
  llmbench generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
  llmbench generate ./model --raw --max-tokens 40 "Once upon a time" "In 1969,"
  llmbench generate ./model "Name a colour" --temperature 0.8 --json out.json`;

function stopString(text: string): string {
  if (text === "") throw new InvalidArgumentError("It must not be empty.");
  return text;
}

function logitBias(text: string, earlier: Record<number, number> = {}): Record<number, number> {
  const [, id, bias] = /^(\d+)=(.+)$/.exec(text) ?? [];
  if (!id || !bias) throw new InvalidArgumentError("It must be a token id and a number, like 42=-5.");
  return { ...earlier, [integer(0)(id)]: anyNumber(bias) };
}

export function addGenerateCommand(program: Command): void {
  const command = program
    .command("generate")
    .summary("Print completions")
    .description("Print a model's completions of one or more prompts")
    .argument("<model>", "a Hugging Face folder or hub id")
    .argument("<prompt...>", "each argument is one prompt, so quote it")
    .optionsGroup("Output:")
    .option("--raw", "skip the chat template")
    .option("--json <file>", "write [{text, tokenIds, finishReason}]")
    .option("--logprobs <n>", "add log-probabilities to --json, with the n likeliest tokens", integer(0, 20))
    .optionsGroup("Stopping:")
    .option("--max-tokens <n>", "most tokens to generate (default: what the session length leaves)", integer(1))
    .option("--min-tokens <n>", "nothing stops the text before this many tokens", integer(0))
    .option("--stop <text>", "end before this text; may be repeated", collected(stopString))
    .option("--stop-token-id <id>", "end at this token; may be repeated", collected(integer(0)))
    .option("--ignore-eos", "go on past the model's end-of-text token")
    .addHelpText("after", EXAMPLES);
  addSamplingFlags(command, { temperature: 0, topK: 0, topP: 1 });
  const positive = numberWhere("a number above 0", (value) => value > 0);
  const penalty = numberWhere("a number from -2 to 2", (value) => Math.abs(value) <= 2);
  command
    .option("--min-p <p>", "drop tokens less than p times as likely as the likeliest", share)
    .option("--seed <n>", "makes sampling repeatable", seed)
    .option("--repetition-penalty <x>", "above 1, discourages tokens already seen", positive)
    .option("--presence-penalty <x>", "taken from the logit of each token already generated", penalty)
    .option("--frequency-penalty <x>", "the same, once for each time it was generated", penalty)
    .option("--logit-bias <id=bias>", "add to a token's logit; may be repeated", logitBias);
  addEngineFlags(command);
  command.action(
    exitingWith(async (model: string, prompts: string[], flags: GenerateFlags) => {
      warnOfIdleSampling(command, ["temperature", "topK", "topP", "minP", "seed"]);
      const { runGenerate } = await import("./run/generate.ts");
      return runGenerate(model, prompts, flags);
    }),
  );
}
