import { type Command, InvalidArgumentError } from "commander";
import { exitingWith } from "./exit.ts";
import { addEngineFlags } from "./flags/engine.ts";
import { addFormatFlags } from "./flags/response-format.ts";
import { addSamplingFlags, warnOfUnusedSampling } from "./flags/sampling.ts";
import { anyNumber, collected, integer, numberWhere, seed, share, someText } from "./flags/values.ts";
import type { GenerateFlags } from "./run/generate.ts";

const EXAMPLES = `
Examples:
  llmbench generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
  llmbench generate HuggingFaceTB/SmolVLM-256M-Instruct "What is in this picture?" --image photo.jpg
  llmbench generate ./model --raw --max-tokens 40 "Once upon a time" "In 1969,"
  llmbench generate ./model "Name a colour" --temperature 0.8 --json out.json
  llmbench generate ./model "Name a colour" --beam-width 4 -n 2 --max-tokens 20 --bad-word blue`;

function logitBias(text: string, earlier: Record<number, number> = {}): Record<number, number> {
  const [, id, bias] = /^(\d+)=(.+)$/.exec(text) ?? [];
  if (!id || !bias) throw new InvalidArgumentError("It must be a token id and a number, like 42=-5.");
  return { ...earlier, [integer(0)(id)]: anyNumber(bias) };
}

function biasWord(text: string, earlier: Record<string, number> = {}): Record<string, number> {
  const [, word, bias] = /^(.+)=([^=]+)$/s.exec(text) ?? [];
  if (!word || !bias) throw new InvalidArgumentError("It must be a text and a number, like ' sea=2.5'.");
  return { ...earlier, [word]: anyNumber(bias) };
}

export function addGenerateCommand(program: Command): void {
  const command = program
    .command("generate")
    .summary("Print completions")
    .description("Print a model's completions of one or more prompts")
    .argument("<model>", "a Hugging Face folder or hub id")
    .argument("<prompt...>", "each argument is one prompt, so quote it")
    .option("--image <file>", "an image that goes before the text of each prompt; may be repeated", collected(someText))
    .optionsGroup("Output:")
    .option("--raw", "skip the chat template")
    .option("--prompt-embedding-table <file>", "embeddings that go before each prompt: a JSON array of rows")
    .option("-n, --num-answers <n>", "answers to each prompt: drawn one by one, or the best beams", integer(1, 128))
    .option("--pad-id <id>", "in --json, fill each answer's tokenIds to the longest's length", integer(0))
    .option("--json <file>", "write [{text, tokenIds, finishReason}]")
    .option("--logprobs <n>", "add log-probabilities to --json, with the top n alternatives", integer(0, 20))
    .optionsGroup("Stopping:")
    .option("--max-tokens <n>", "most tokens to generate (default: the rest of the context length)", integer(1))
    .option("--min-tokens <n>", "nothing stops the text before this many tokens", integer(0))
    .option("--stop <text>", "end before this text; may be repeated", collected(someText))
    .option("--stop-token-id <id>", "end at this token; may be repeated", collected(integer(0)))
    .option("--end-id <id>", "end at this token, in place of the model's EOS token", integer(0))
    .option("--ignore-eos", "continue past the model's EOS token")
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
    .option("--logit-bias <id=bias>", "add to a token's logit; may be repeated", logitBias)
    .option("--bias-word <text=bias>", "add to the logit of each of the text's tokens; may be repeated", biasWord)
    .option("--bad-word <text>", "never complete this text; may be repeated", collected(someText))
    .optionsGroup("Beam search:")
    .option("--beam-width <n>", "search with n beams; the text comes at the end", integer(1, 128))
    .option("--length-penalty <p>", "a beam scores its log-probability / length^p (default: 1)", anyNumber);
  addFormatFlags(command);
  addEngineFlags(command);
  command.action(
    exitingWith(async (model: string, prompts: string[], flags: GenerateFlags) => {
      warnOfUnusedSampling(command, "minP", "seed");
      const { runGenerate } = await import("./run/generate.ts");
      return runGenerate(model, prompts, flags);
    }),
  );
}
