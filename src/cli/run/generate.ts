import { existsSync } from "node:fs";
import { join } from "node:path";
import { type PreparedEngine, prepareEngine } from "../../engine/engine.ts";
import { readText } from "../../engine/models/read-file.ts";
import { pipelineOver } from "../../engine/pipeline.ts";
import { checkCombination, checkSettings } from "../../engine/settings.ts";
import type { Choice, GenerationSettings, Prompt, Result, Update } from "../../engine/types.ts";
import { InputError, messageOf } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { pipelineOptionsOf } from "../flags/engine.ts";
import type { GenerateFlags } from "../generate.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";
import { jsonText, optionalOutput, readerStream } from "../output/file.ts";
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
  { logprobs, json, minTokens = 0, maxTokens, padId, numAnswers = 1, beamWidth = 1, temperature, topK }: GenerateFlags,
): void {
  const misplaced = misplacedModel(model, texts);
  if (misplaced !== undefined) {
    throw new InputError(`The arguments look swapped. The model comes first: llmbench generate ${misplaced} PROMPT`);
  }
  if (logprobs !== undefined && json === undefined) {
    throw new InputError("--logprobs are written only to the JSON result. Add --json FILE.");
  }
  if (padId !== undefined && (json === undefined || numAnswers === 1)) {
    throw new InputError("--pad-id evens out several answers in the JSON result. Add -n and --json FILE.");
  }
  if (numAnswers > 1 && beamWidth === 1 && (temperature === 0 || topK === 1)) {
    log.warn(`All ${numAnswers} answers will be the same. Raise --temperature, or set --beam-width.`);
  }
  if (maxTokens !== undefined && minTokens > maxTokens) {
    throw new InputError(`--min-tokens ${minTokens} is above --max-tokens ${maxTokens}.`);
  }
}

/** Its shape is checked with the other settings. */
async function readEmbeddingTable(path: string): Promise<number[][]> {
  const text = await readText(path);
  try {
    return JSON.parse(text) ?? [];
  } catch (error) {
    throw new InputError(
      `--prompt-embedding-table ${path} must be a JSON array of rows, such as a tensor's tolist(): ${messageOf(error)}`,
    );
  }
}

/** Restates the engine's complaint with the names of flags. */
function inFlagTerms<Value>(check: () => Value): Value {
  const flagOf = (setting: string) =>
    `--${setting.replace(/(?<=Word|Id)s$/, "").replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`;
  try {
    return check();
  } catch (error) {
    throw new InputError(
      messageOf(error)
        .replace(/\b(?:[a-z]+[A-Z]\w*|temperature)\b/g, flagOf)
        .replace(/^n /, "-n "),
    );
  }
}

async function settingsOf(flags: GenerateFlags): Promise<GenerationSettings> {
  const table = flags.promptEmbeddingTable;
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
    endId: flags.endId,
    padId: flags.padId,
    badWords: flags.badWord,
    biasWords: flags.biasWord,
    n: flags.numAnswers,
    beamWidth: flags.beamWidth,
    lengthPenalty: flags.lengthPenalty,
    promptEmbeddingTable: table === undefined ? undefined : await readEmbeddingTable(table),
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

/** Prints in order: the earliest open answer as it streams, and the others when their turn comes. */
async function printInOrder(
  updates: AsyncIterable<Update>,
  [prompts, answersEach]: [number, number],
  out: NodeJS.WriteStream,
): Promise<Result[]> {
  const results: Result[] = [];
  const count = prompts * answersEach;
  const promptOf = (answer: number) => Math.floor(answer / answersEach);
  const label = (answer: number) => `${promptOf(answer) + 1}${answersEach > 1 ? `.${(answer % answersEach) + 1}` : ""}`;
  const heading = (answer: number) => `${answer > 0 ? "\n" : ""}[${label(answer)}] `;
  const unprinted = Array.from({ length: count }, (_, answer) => (count > 1 ? heading(answer) : ""));
  let current = 0;
  for await (const { index, choice = 0, text, result } of updates) {
    unprinted[index * answersEach + choice] += text;
    if (result) results[index] = result;
    for (; current < count; current++) {
      out.write(unprinted[current] ?? "");
      unprinted[current] = "";
      const ended = results[promptOf(current)];
      if (!ended) break;
      const { text, error } = ended.choices?.[current % answersEach] ?? ended;
      if (count > 1 || text !== "") out.write("\n");
      if (error !== undefined) log.error(`Prompt ${label(current)} failed: ${error}`);
    }
  }
  return results;
}

function savedFields({ text, tokenIds, finishReason, error, logprobs, score }: Choice) {
  return { text, tokenIds, finishReason, error, logprobs, score };
}

function savedResult(result: Result | undefined) {
  // Ctrl-C can come before a prompt was even read.
  if (!result) return { text: "", tokenIds: [], finishReason: "aborted" };
  return { ...savedFields(result), choices: result.choices?.map(savedFields) };
}

export async function runGenerate(model: string, texts: string[], flags: GenerateFlags): Promise<number> {
  const options = pipelineOptionsOf(flags);
  const json = optionalOutput("--json", flags.json);
  checkArguments(model, texts, flags);
  const settings = await settingsOf(flags);
  inFlagTerms(() => checkCombination(settings));
  return withProgress(async (display) => {
    const prepared = await prepareEngine(model, { ...options, onProgress: display.update });
    try {
      const prompts = promptsOf(texts, prepared, flags.raw);
      inFlagTerms(() => checkSettings(settings, { ...prepared, hasTokenizer: true }));
      const pipeline = pipelineOver(await prepared.start());

      const out = readerStream([json]);
      const interrupt = interruptible();
      const readerLeft = new AbortController();
      if (!json) out.once("error", () => readerLeft.abort());
      const signal = AbortSignal.any([interrupt, readerLeft.signal]);
      const updates = pipeline.stream(prompts, { ...settings, signal });
      const results = await printInOrder(updates, [prompts.length, settings.n ?? 1], out);
      json?.replace(jsonText(prompts.map((_, index) => savedResult(results[index]))));

      if (interrupt.aborted) return EXIT.interrupted;
      const answers = results.flatMap((result) => result.choices ?? [result]);
      return answers.some(({ finishReason }) => finishReason === "error") ? EXIT.failed : EXIT.done;
    } finally {
      await prepared.close();
    }
  });
}
