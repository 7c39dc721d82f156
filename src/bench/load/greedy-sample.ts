// The sample of a run's requests that `--verify` makes greedy. It depends only on the seed and the request.
import type { Fields } from "../../json.ts";
import { uniformAt } from "../../random.ts";
import { API_FORMS } from "../apis.ts";
import { apiFor, type Routing } from "../targets/routing.ts";
import type { GreedyAnswer, Reply, Target } from "../targets/target.ts";
import { partsIn } from "../workload/images.ts";
import type { BenchRequest } from "../workload/types.ts";

/** How a target is sent its requests. */
export interface RequestContext {
  /** Absent for a target that takes only a text or token ids. */
  routing?: Routing | undefined;
  extraBody: Fields;
  ignoreEos?: boolean;
  /** Flags give stop strings or stop tokens. */
  hasStops?: boolean;
  /** Where records name several models: the one that the reference stands for. */
  model?: string | undefined;
}

export interface SamplePlan extends RequestContext {
  seed: number;
  /** The share of requests to draw. */
  share: number;
  /** Where time ends the run, request `i` is drawn with a chance of at least this over `i + 1`. */
  reservoir: number;
  /** The fields that a greedy request adds. */
  fields: Fields;
  /** One number, shared by the threads: how many requests are open. */
  inFlight: Int32Array;
}

const SEED_OFFSET = 2 ** 49;
/** Multiples of irrational numbers spread evenly, so the sample has close to the size asked for and covers the run. */
const STRIDES = { index: Math.E % 1, turn: Math.sqrt(3), agent: Math.sqrt(7) };

/** Fields under which a correct server may pass over the likeliest token, or reads another prompt than the reference. */
const UNSCORABLE: [reason: string, names: RegExp][] = [
  ["with tools", /^(tools|functions)$/],
  [
    "with a response format",
    /^(response_format|structured_outputs|guided_(json|regex|choice|grammar)|regex|ebnf|json_schema|grammar)$/,
  ],
  ["with banned or biased tokens", /^(logit_bias|bad_words|allowed_token_ids|embedding_bias_words|\w+_budget)$/],
  ["with several answers or beams", /^(n|best_of|use_beam_search|beam_width)$/],
  ["with a field that changes the prompt", /^(echo|suffix|documents|chat_template|truncate_prompt_tokens)$/],
];

function isSet(value: unknown): boolean {
  if (typeof value !== "object" || value === null) return Boolean(value) && value !== 1;
  return Object.keys(value).length > 0 && Object(value).type !== "text";
}

/** Says why the reference could not score the answer to this request, if so. */
export function explainUnscorable(request: BenchRequest, context: RequestContext): string | undefined {
  const { routing, extraBody, model } = context;
  if (routing && API_FORMS[apiFor(request.api, routing)] === "inputs") return "for embeddings or rerank";
  if (request.api === "responses" || request.api === "messages") return "written for the Responses or Messages API";
  if (partsIn(request.prompt).some(({ type }) => type !== "text")) return "with images or other media";
  if (model !== undefined && (request.fields?.model ?? model) !== model) return "for another model";
  const fields = Object.entries({ ...(routing && request.fields), ...extraBody }).filter(([, value]) => isSet(value));
  return UNSCORABLE.find(([, names]) => fields.some(([name]) => names.test(name)))?.[0];
}

function drawFor({ seed, share, reservoir }: SamplePlan, { index, turn, agent = 0 }: BenchRequest): number | undefined {
  const start = uniformAt(seed + SEED_OFFSET, 0);
  const draw = (start + index * STRIDES.index + turn * STRIDES.turn + agent * STRIDES.agent) % 1;
  return index >= 0 && draw < Math.max(share, reservoir / (index + 1)) ? draw : undefined;
}

/** Undefined unless the request completed. */
export function keepAnswer(request: BenchRequest, reply: Reply, inFlight: number): GreedyAnswer | undefined {
  if (reply.outcome !== "completed") return undefined;
  const { generated = { chunks: [], tokenIds: reply.tokenIds, idsOnly: true }, tokenSource } = reply;
  return {
    ...generated,
    request,
    inFlight,
    cachedTokens: reply.cachedTokens,
    promptTokens: reply.ownTokens === undefined ? undefined : reply.inputTokens,
    outputTokens: tokenSource === "chunks" ? undefined : reply.outputTokens,
    hasStopped:
      reply.outputTokens < request.outputTokens &&
      /^(stop|end_turn|eos\w*|end_id|completed)$/.test(reply.finishReason ?? ""),
  };
}

/** Makes the sample's requests greedy, and gives their replies `sampled`. Other requests pass through unchanged. */
export function withGreedySample(target: Target, plan: SamplePlan | undefined): Target {
  if (!plan) return target;
  return {
    async prepare(request, signal) {
      const draw = drawFor(plan, request);
      const leftOut = draw === undefined ? undefined : explainUnscorable(request, plan);
      const isGreedy = draw !== undefined && !leftOut && request.cancelAfterChunks === undefined;
      const send = await target.prepare(isGreedy ? { ...request, greedy: plan.fields } : request, signal);
      return async () => {
        const atSend = Atomics.add(plan.inFlight, 0, 1) + 1;
        const reply = await send();
        const inFlight = Math.max(atSend, Atomics.sub(plan.inFlight, 0, 1));
        if (draw === undefined) return reply;
        const answer = isGreedy ? keepAnswer(request, reply, inFlight) : undefined;
        const sampled = answer ? { draw, answer } : { draw, leftOut: leftOut ?? "that failed or were cancelled" };
        return { ...reply, greedy: isGreedy || undefined, sampled };
      };
    },
  };
}
