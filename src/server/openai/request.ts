import { z } from "zod";
import type { ChatSettings } from "../../engine/chat/types.ts";
import type { GenerationSettings, Prompt } from "../../engine/types.ts";
import { checkSize, invalidParam } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { parseBody, stringArray } from "../parse-body.ts";
import { type GenerationRequest, narrowSeed } from "../request.ts";
import type { Service } from "../service.ts";
import { createCamelCaseCheck, refuseUnsupported, unsupportedParam } from "../unsupported.ts";
import { checkModel, flag, readFields, stringOrArray } from "./body.ts";
import {
  checkChatTemplate,
  limitMessages,
  readChatSettings,
  readRawPromptSettings,
  TEMPLATE_FIELDS,
} from "./messages.ts";
import { FORMAT_FIELDS, readResponseFormat } from "./response-format.ts";

/** A parsed chat or completion request: what to generate, and how to format the response. */
export interface OpenAiRequest {
  generation: GenerationRequest;
  stream: boolean;
  /** Which chunks of a stream carry the usage. */
  usage: "none" | "last" | "all";
  echo: boolean;
  /** vLLM's `prompt_logprobs`: how many top tokens to report for each prompt token. */
  promptLogprobs: number | undefined;
  returnTokenIds: boolean;
  /** Whether log-probabilities name tokens by id instead of by text. */
  tokensAsIds: boolean;
}

const DEFAULT_COMPLETION_TOKENS = 16;

const number = z.number().optional();
/** A field that the engine validates. */
const checkedLater = <Value>() => z.custom<Value>().optional();

const SHARED_FIELDS = {
  ...FORMAT_FIELDS,
  model: z.string().optional(),
  stream: flag,
  stream_options: z
    .object({ include_usage: z.boolean().nullish(), continuous_usage_stats: z.boolean().nullish() })
    .optional(),
  n: number,
  best_of: number,
  use_beam_search: flag,
  length_penalty: number,
  echo: flag,
  prompt_logprobs: number,
  max_tokens: number,
  max_completion_tokens: number,
  min_tokens: number,
  min_new_tokens: number,
  temperature: number,
  top_k: number,
  top_p: number,
  min_p: number,
  repetition_penalty: number,
  presence_penalty: number,
  frequency_penalty: number,
  logit_bias: checkedLater<Record<number, number>>(),
  bad_words: stringArray("an array of strings").optional(),
  seed: number,
  stop: checkedLater<string | string[] | false>(),
  stop_token_ids: checkedLater<number[]>(),
  ignore_eos: flag,
  add_special_tokens: flag,
  cache_salt: z.string().max(LIMITS.cacheSalt).optional(),
  return_token_ids: flag,
  return_tokens_as_token_ids: flag,
};

const COMPLETION = z.object({
  ...SHARED_FIELDS,
  ...TEMPLATE_FIELDS,
  prompt: stringOrArray("a string, an array of token ids, or an array of either"),
  // lmdeploy's users send false here, as they do to the chat route.
  logprobs: z.union([z.number(), z.literal(false)], { error: "a whole number from 0 to 20" }).optional(),
});

const CHAT = z.object({
  ...SHARED_FIELDS,
  ...TEMPLATE_FIELDS,
  messages: stringOrArray("an array of messages"),
  logprobs: flag,
  top_logprobs: number,
});

const refuseCamelCase = createCamelCaseCheck(Object.keys(CHAT.shape));

type SharedBody = z.output<z.ZodObject<typeof SHARED_FIELDS>>;
/** `n` becomes the request's `choices`, and `buildRequest` reads the format. The OpenAI API has no fields for the others. */
type OtherSettings = "n" | "responseFormat" | "biasWords" | "endId" | "padId" | "promptEmbeddingTable";
type LengthField = "max_tokens" | "max_completion_tokens";

/** Other servers read -1 as "not set". */
const unlessMinusOne = (value: number | undefined) => (value === -1 ? undefined : value);

const readMinTokens = (body: SharedBody) => body.min_tokens ?? body.min_new_tokens;

function parseStop({ stop }: SharedBody): GenerationSettings["stop"] {
  if (stop === false || stop === "") return undefined;
  return Array.isArray(stop) && stop.length <= LIMITS.stopStrings ? stop.filter((text) => text !== "") : stop;
}

function parseSamplingParams(
  body: SharedBody,
  maxTokens: number | undefined,
  logprobs: number | undefined,
): GenerationSettings {
  // The engine runs a request for no tokens only if it scores the prompt.
  const echoedLogprobs = body.echo ? (logprobs ?? (maxTokens === 0 ? 0 : undefined)) : undefined;
  // Older vLLM clients give the width as best_of.
  const beamWidth = body.use_beam_search ? (body.best_of ?? body.n) : undefined;
  return {
    maxTokens: unlessMinusOne(maxTokens),
    minTokens: readMinTokens(body),
    temperature: body.use_beam_search ? 0 : (body.temperature ?? 1),
    // A top_p of 0 keeps only the likeliest token.
    topK: body.top_p === 0 ? 1 : unlessMinusOne(body.top_k),
    topP: body.top_p || undefined,
    minP: body.min_p,
    repetitionPenalty: body.repetition_penalty,
    presencePenalty: body.presence_penalty,
    frequencyPenalty: body.frequency_penalty,
    logitBias: body.logit_bias,
    badWords: body.bad_words,
    seed: narrowSeed(unlessMinusOne(body.seed)),
    stop: parseStop(body),
    stopTokenIds: body.stop_token_ids,
    ignoreEos: body.ignore_eos,
    logprobs,
    promptLogprobs: body.prompt_logprobs ?? echoedLogprobs,
    beamWidth,
    lengthPenalty: (beamWidth ?? 1) > 1 ? body.length_penalty : undefined,
  } satisfies Record<Exclude<keyof GenerationSettings, OtherSettings | keyof ChatSettings>, unknown>;
}

function buildRequest(body: SharedBody, lengthField: LengthField, generation: GenerationRequest): OpenAiRequest {
  if (body.prompt_logprobs !== undefined && body.stream) {
    throw invalidParam("prompt_logprobs", "cannot be streamed. Set stream to false, or use echo with logprobs");
  }
  const { include_usage, continuous_usage_stats } = body.stream_options ?? {};
  const { format, field: formatField } = readResponseFormat(body) ?? {};
  return {
    generation: {
      ...generation,
      settings: { ...generation.settings, responseFormat: format },
      choices: body.n,
      promptOptions: {
        addSpecialTokens: body.add_special_tokens,
        cacheSalt: body.cache_salt,
        ...generation.promptOptions,
      },
      fieldNames: {
        maxTokens: lengthField,
        responseFormat: formatField,
        promptLogprobs: body.prompt_logprobs === undefined ? "logprobs" : "prompt_logprobs",
        beamWidth: body.best_of === undefined ? "n" : "best_of",
        minTokens: body.min_tokens === undefined ? "min_new_tokens" : "min_tokens",
        ...generation.fieldNames,
      },
    },
    stream: body.stream ?? false,
    usage: !include_usage ? "none" : continuous_usage_stats ? "all" : "last",
    echo: body.echo ?? false,
    promptLogprobs: body.prompt_logprobs,
    returnTokenIds: body.return_token_ids ?? false,
    tokensAsIds: body.return_tokens_as_token_ids ?? false,
  };
}

function read<Body extends SharedBody>(schema: z.ZodType<Body>, raw: unknown, service: Service): Body {
  const fields = readFields(raw);
  const body = parseBody(schema, fields);
  checkModel(body.model, service);
  // When best_of equals n, every choice is returned, so no ranking is needed.
  if (fields.best_of === body.n || body.use_beam_search) delete fields.best_of;
  if (body.use_beam_search) delete fields.length_penalty;
  refuseCamelCase(fields);
  for (const name in FORMAT_FIELDS) delete fields[name];
  refuseUnsupported(fields);
  const { max_new_tokens, ...sampling } = service.samplingDefaults;
  // A beam search does not sample.
  return body.use_beam_search ? body : { ...sampling, ...body };
}

function parsePrompts(prompt: string | unknown[]): Prompt[] {
  const list = typeof prompt === "string" || typeof prompt[0] === "number" ? [prompt] : prompt;
  checkSize("prompt", list.length, "items", LIMITS.sequences);
  const item = stringOrArray("a string or an array of token ids");
  return list.map((each, index) => {
    const content = typeof each === "string" ? each : parseBody(item, each, `prompt[${index}]`);
    return typeof content === "string" ? content : { tokenIds: content as number[] };
  });
}

export function readCompletion(raw: unknown, service: Service): OpenAiRequest {
  const body = read(COMPLETION, raw, service);
  const logprobs = body.logprobs === false ? undefined : body.logprobs;
  if (body.echo && logprobs !== undefined && (body.prompt_logprobs ?? logprobs) !== logprobs) {
    throw invalidParam("prompt_logprobs", "must equal logprobs when echo is set, since both then score the prompt");
  }
  // lmdeploy's client sends both length fields, with the default in the one that its caller did not set.
  const newer = body.max_completion_tokens;
  const superseded = newer !== undefined && (newer !== DEFAULT_COMPLETION_TOKENS || body.max_tokens === undefined);
  const lengthField = superseded ? "max_completion_tokens" : "max_tokens";
  const maxTokens = body[lengthField] ?? Math.max(DEFAULT_COMPLETION_TOKENS, readMinTokens(body) ?? 0);
  return buildRequest(body, lengthField, {
    prompts: parsePrompts(body.prompt),
    settings: { ...parseSamplingParams(body, maxTokens, logprobs), ...readRawPromptSettings(body) },
    fieldNames: { text: "prompt", tokenIds: "prompt" },
  });
}

export function readChat(raw: unknown, service: Service): OpenAiRequest {
  const body = read(CHAT, raw, service);
  const { messages, logprobs, top_logprobs = 0 } = body;
  if (body.echo) throw unsupportedParam("echo", "echoes only the prompts of /v1/completions");
  if (top_logprobs !== 0 && !logprobs) {
    throw invalidParam("top_logprobs", "needs logprobs to be true");
  }
  if (typeof messages !== "string") checkChatTemplate(service, body.add_special_tokens);
  const lengthField = body.max_completion_tokens === undefined ? "max_tokens" : "max_completion_tokens";
  const { max_new_tokens } = service.samplingDefaults;
  const maxTokens = body[lengthField] ?? (max_new_tokens && Math.max(max_new_tokens, readMinTokens(body) ?? 0));
  return buildRequest(body, lengthField, {
    // As in lmdeploy, a bare string is a raw prompt.
    prompts: [typeof messages === "string" ? messages : { messages: limitMessages(messages) }],
    settings: {
      ...parseSamplingParams(body, maxTokens, logprobs ? top_logprobs : undefined),
      ...(typeof messages === "string" ? readRawPromptSettings(body) : readChatSettings(body)),
    },
    fieldNames: { text: "messages", logprobs: "top_logprobs" },
  });
}
