import { z } from "zod";
import { describeValue } from "../../errors.ts";
import { type Fields, withoutNulls } from "../../json.ts";
import { ApiError, invalidParam } from "../api-error.ts";
import { parseBody, stringArray } from "../parse-body.ts";
import type { GenerationRequest } from "../request.ts";

const TEXTS_EXPECTED = "a string or an array of strings";
export const TEXTS = z.union([z.string(), stringArray(TEXTS_EXPECTED)], TEXTS_EXPECTED);

/** MII's generation arguments, with its defaults. */
const KWARGS = z.object({
  max_length: z.int().optional(),
  max_new_tokens: z.int().optional(),
  min_new_tokens: z.int().optional(),
  ignore_eos: z.boolean().optional(),
  do_sample: z.boolean().default(true),
  temperature: z.number().default(1),
  top_k: z.int().optional(),
  top_p: z.number().default(0.9),
  stop: TEXTS.optional(),
  return_full_text: z.boolean().optional(),
  stream: z.boolean().optional(),
  // Accepted and ignored, because MII itself overwrites it.
  prompt_length: z.unknown().optional(),
});

interface MiiRequest {
  generation: GenerationRequest;
  stream: boolean;
  /** The text to put before a prompt's completion: the prompt itself under `return_full_text`. */
  echo(index: number): string;
  /** Each prompt's token count, filled in before its first update. */
  promptTokens: number[];
}

export function readRequest(prompts: string[], given: Fields): MiiRequest {
  const fields = withoutNulls(given);
  const unknown = Object.keys(fields).find((name) => !Object.hasOwn(KWARGS.shape, name));
  if (unknown !== undefined) {
    const known = Object.keys(KWARGS.shape).join(", ");
    throw new ApiError("invalid", `${describeValue(unknown)} is not supported. MII's settings are ${known}.`);
  }
  const kwargs = parseBody(KWARGS, fields);
  const { max_length: maxLength = Number.POSITIVE_INFINITY } = kwargs;
  const promptTokens: number[] = [];
  return {
    stream: kwargs.stream ?? false,
    echo: (index) => (kwargs.return_full_text && prompts[index]) || "",
    promptTokens,
    generation: {
      prompts,
      settings: {
        maxTokens: kwargs.max_new_tokens,
        minTokens: kwargs.min_new_tokens,
        ignoreEos: kwargs.ignore_eos,
        temperature: kwargs.do_sample ? kwargs.temperature : 0,
        topK: kwargs.top_k,
        topP: kwargs.top_p,
        stop: kwargs.stop,
      },
      onPrompt(checked) {
        const { length } = checked.prompt;
        if (length >= maxLength) {
          throw invalidParam("max_length", `(${maxLength}) must be above the prompt's ${length} tokens`);
        }
        checked.maxTokens = Math.min(checked.maxTokens, maxLength - length);
        promptTokens.push(length);
      },
      fieldNames: { maxTokens: "max_new_tokens", minTokens: "min_new_tokens" },
    },
  };
}
