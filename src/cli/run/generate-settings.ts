import { readText } from "../../engine/models/read-file.ts";
import { flagName } from "../../engine/options.ts";
import { checkCombination } from "../../engine/settings.ts";
import type { GenerationSettings } from "../../engine/types.ts";
import { InputError, messageOf } from "../../errors.ts";
import type { GenerateFlags } from "../generate.ts";
import { log } from "../log.ts";

function checkFlags({
  logprobs,
  json,
  minTokens = 0,
  maxTokens,
  padId,
  numAnswers = 1,
  beamWidth = 1,
  temperature,
  topK,
}: GenerateFlags): void {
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
export function inFlagTerms<Value>(check: () => Value): Value {
  const flagOf = (setting: string) => flagName(setting.replace(/(?<=Word|Id)s$/, ""));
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

/** Refuses what can be refused before the model is opened. */
export async function settingsOf(flags: GenerateFlags): Promise<GenerationSettings> {
  checkFlags(flags);
  const table = flags.promptEmbeddingTable;
  const settings = {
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
  inFlagTerms(() => checkCombination(settings));
  return settings;
}
