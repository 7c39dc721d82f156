import { FieldError } from "../engine/field-error.ts";
import type { Config } from "../engine/models/config.ts";
import { checkSettings, type ModelLimits } from "../engine/settings.ts";
import { InputError, messageOf } from "../errors.ts";
import { toApiError } from "./api-error.ts";

/** The keys of `generation_config.json` that vLLM applies, and their settings. Like vLLM, we ignore `do_sample`. */
const KEYS = {
  temperature: "temperature",
  top_k: "topK",
  top_p: "topP",
  min_p: "minP",
  repetition_penalty: "repetitionPenalty",
  max_new_tokens: "maxTokens",
} as const;

/** The values for fields that a request to OpenAI's routes leaves out. */
export type SamplingDefaults = Partial<Record<keyof typeof KEYS, number>>;

/** A bad value is refused here, at start-up. Otherwise every request would fail on a field that it never sent. */
export function readSamplingDefaults(config: Config | undefined, limits: ModelLimits): SamplingDefaults {
  const defaults: SamplingDefaults = {};
  try {
    for (const key of Object.keys(KEYS) as (keyof typeof KEYS)[]) {
      // Files that were written for vLLM turn top-k off with -1.
      if (!config?.has(key) || (key === "top_k" && config.is(key, -1))) continue;
      defaults[key] = config.number(key);
      checkSettings({ [KEYS[key]]: defaults[key] }, limits);
    }
  } catch (error) {
    const problem =
      error instanceof FieldError
        ? `In generation_config.json, ${toApiError(error, { maxTokens: "max_new_tokens" }).message}`
        : messageOf(error);
    throw new InputError(`${problem} Correct the file, or add --generation-config none.`);
  }
  return defaults;
}
