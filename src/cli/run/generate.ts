import { existsSync } from "node:fs";
import { join } from "node:path";
import { type PreparedEngine, prepareEngine } from "../../engine/engine.ts";
import { pipelineOver } from "../../engine/pipeline.ts";
import { checkSettings } from "../../engine/settings.ts";
import type { GenerationSettings, Prompt, Result, Update } from "../../engine/types.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { pipelineOptionsOf } from "../flags/engine.ts";
import type { GenerateFlags } from "../generate.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";
import { jsonText, optionalOutput, readerStream } from "../output-file.ts";
import { withProgress } from "../progress-display.ts";

const OWNER_AND_NAME = /^\S+\/\S+$/;

/** The prompt that is really the model, if the arguments are swapped. */
function misplacedModel(model: string, texts: string[]): string | undefined {
  if (existsSync(model) || OWNER_AND_NAME.test(model)) return undefined;
  const folder = texts.find((text) => text !== "" && existsSync(join(text, "config.json")));
  // A single word may be a hub id, as gpt2 is.
  return folder ?? (/\s/.test(model) ? texts.find((text) => OWNER_AND_NAME.test(text)) : undefined);
}

function checkArguments(
  model: string,
  texts: string[],
  { logprobs, json, minTokens = 0, maxTokens }: GenerateFlags,
): void {
  const misplaced = misplacedModel(model, texts);
  if (misplaced !== undefined) {
    throw new InputError(`The arguments look swapped. The model comes first: llmbench generate ${misplaced} PROMPT`);
  }
  if (logprobs !== undefined && json === undefined) {
    throw new InputError("--logprobs are written only to the JSON result. Add --json FILE.");
  }
  if (maxTokens !== undefined && minTokens > maxTokens) {
    throw new InputError(`--min-tokens ${minTokens} is above --max-tokens ${maxTokens}.`);
  }
}

function settingsOf(flags: GenerateFlags): GenerationSettings {
  return {
    maxTokens: flags.maxTokens,
    minTokens: flags.minTokens,
    temperature: flags.temperature,
    topK: flags.topK,
    topP: flags.topP,
    minP: flags.minP,
    repetitionPenalty: flags.repetitionPenalty,
    presencePenalty: flags.presencePenalty,
    frequencyPenalty: flags.frequencyPenalty,
    logitBias: flags.logitBias,
    seed: flags.seed,
    stop: flags.stop,
    stopTokenIds: flags.stopTokenId,
    ignoreEos: flags.ignoreEos,
    logprobs: flags.logprobs,
  } satisfies Record<keyof GenerationSettings, unknown>;
}

function promptsOf(texts: string[], { tokenizer }: PreparedEngine, raw: boolean | undefined): Prompt[] {
  if (!tokenizer) throw new InputError("The model has no tokenizer to read the prompts with. Add --tokenizer.");
  if (raw) return texts;
  if (!tokenizer.hasChatTemplate) {
    log.warn("The model has no chat template, so it continues each prompt as plain text, as with --raw.");
    return texts;
  }
  // The template would hide that a prompt is empty.
  return texts.map((content) => (content === "" ? content : { messages: [{ role: "user", content }] }));
}

/** Prints in the prompts' order: the earliest open prompt as it streams, and the others when their turn comes. */
async function printInOrder(updates: AsyncIterable<Update>, count: number, out: NodeJS.WriteStream): Promise<Result[]> {
  const results: Result[] = [];
  const heading = (index: number) => `${index > 0 ? "\n" : ""}[${index + 1}] `;
  const unprinted = Array.from({ length: count }, (_, index) => (count > 1 ? heading(index) : ""));
  let current = 0;
  for await (const { index, text, result } of updates) {
    unprinted[index] += text;
    if (result) results[index] = result;
    for (; current < count; current++) {
      out.write(unprinted[current] ?? "");
      unprinted[current] = "";
      const ended = results[current];
      if (!ended) break;
      if (count > 1 || ended.text !== "") out.write("\n");
      if (ended.finishReason === "error") log.error(`Prompt ${current + 1} failed: ${ended.error}`);
    }
  }
  return results;
}

function savedFields(result: Result | undefined) {
  // Ctrl-C can come before a prompt was even read.
  if (!result) return { text: "", tokenIds: [], finishReason: "aborted" };
  const { text, tokenIds, finishReason, error, logprobs } = result;
  return { text, tokenIds, finishReason, error, logprobs };
}

export async function runGenerate(model: string, texts: string[], flags: GenerateFlags): Promise<number> {
  const options = pipelineOptionsOf(flags);
  const json = optionalOutput("--json", flags.json);
  checkArguments(model, texts, flags);
  return withProgress(async (display) => {
    const prepared = await prepareEngine(model, { ...options, onProgress: display.update });
    try {
      const prompts = promptsOf(texts, prepared, flags.raw);
      const settings = checkSettings(settingsOf(flags), { vocabSize: prepared.vocabSize, hasTokenizer: true });
      const pipeline = pipelineOver(await prepared.start());

      const out = readerStream([json]);
      const interrupt = interruptible();
      const readerLeft = new AbortController();
      if (!json) out.once("error", () => readerLeft.abort());
      const signal = AbortSignal.any([interrupt, readerLeft.signal]);
      const results = await printInOrder(pipeline.stream(prompts, { ...settings, signal }), prompts.length, out);
      json?.replace(jsonText(prompts.map((_, index) => savedFields(results[index]))));

      if (interrupt.aborted) return EXIT.interrupted;
      return results.some(({ finishReason }) => finishReason === "error") ? EXIT.failed : EXIT.done;
    } finally {
      await prepared.close();
    }
  });
}
