// Scores one answer: how far each of its tokens is behind the reference's first choice, given the same tokens before it.
import { createHash } from "node:crypto";
import { type Fields, withoutNulls } from "../../../json.ts";
import { API_FORMS } from "../../apis.ts";
import type { Message } from "../../datasets/conversation.ts";
import { toMessages } from "../../datasets/messages.ts";
import type { RequestContext } from "../../load/greedy-sample.ts";
import { type AnswerText, type ScoredAnswer, UNSCORED } from "../../scores.ts";
import { apiFor } from "../../targets/routing.ts";
import type { GreedyAnswer } from "../../targets/target.ts";
import type { BenchRequest } from "../../workload/types.ts";
import { AnswerTokenizer, type AnswerTokens } from "./answer-tokens.ts";
import { type RankedToken, type Reference, type ScoredToken, TOP_TOKENS } from "./reference.ts";

export interface ScoringOptions extends RequestContext {
  tolerance: number;
  /** Only so many of an answer's first tokens are scored. */
  maxTokens: number;
  savesText: boolean;
}

/** All of a score that does not depend on when the request was sent. */
export type Score = Omit<ScoredAnswer, "stage" | "index" | "turn" | "inFlight" | "cacheHit" | "late">;

interface Position {
  at: number;
  gap: number;
  expected: RankedToken;
  isCloseCall: boolean;
}

const CLOSE_CALL_NATS = 1;
/** A template may hold today's date, which differs between time zones. */
const DATE_TOKENS = 4;
/** A quantized server may end an answer where the end token was a close second. */
const CUT_SHORT_NATS = 2;
const SHOWN_PROMPT_TOKENS = 100;

function listTemplateVariables(fields: Fields): Fields {
  const { reasoning_effort, enable_thinking, add_generation_prompt, continue_final_message } = fields;
  return withoutNulls({
    reasoning_effort,
    enable_thinking: enable_thinking ?? (reasoning_effort ? reasoning_effort !== "none" : undefined),
    add_generation_prompt,
    continue_final_message,
    ...Object(fields.chat_template_kwargs),
  });
}

/** Whether the server may have generated `choice` here, and tokenizing its text again split it otherwise. */
function spellsSameText(choice: RankedToken, rest: ScoredToken[]): boolean {
  const text = rest.map((token) => token.text).join("");
  const isPartial = (token: RankedToken | undefined) => token?.text.includes("\uFFFD");
  return (
    text.startsWith(choice.text) || choice.text.startsWith(text) || Boolean(isPartial(choice) && isPartial(rest[0]))
  );
}

/** The positions that can be judged, each with its gap. */
function listPositions(scored: ScoredToken[], tokens: AnswerTokens, tolerance: number, isForced: boolean): Position[] {
  const positions: Position[] = [];
  let splitAt = Number.NEGATIVE_INFINITY;
  for (const [at, token] of scored.entries()) {
    const likely = token.top.filter(({ logprob }) => (token.top[0] as RankedToken).logprob - logprob <= tolerance);
    // The server may have generated an end token and hidden it, so what it read from here on is unknown.
    if (!tokens.isComplete && likely.some(({ isSpecial, isEnd }) => isSpecial && (isForced || !isEnd))) break;
    // To force a length, some servers mask the end tokens.
    const [expected = token, runnerUp] = token.top.filter(
      ({ isSpecial }) => !isForced || token.isSpecial || !isSpecial,
    );
    const gap = Math.max(0, expected.logprob - token.logprob);
    if (gap > 0 && !tokens.isSure[at]) {
      if (at === splitAt + 1) continue;
      if ([expected, ...likely].some((choice) => choice.id !== token.id && spellsSameText(choice, scored.slice(at)))) {
        splitAt = at;
        continue;
      }
    }
    const margin = expected.logprob - (runnerUp?.logprob ?? Number.NEGATIVE_INFINITY);
    positions.push({ at, gap, expected, isCloseCall: gap > 0 || margin < CLOSE_CALL_NATS });
  }
  return positions;
}

/** Whether the request lets a sound server go on past an end token, or stop without one. */
function readEnding({ fields: own }: BenchRequest, { extraBody, ignoreEos = false, hasStops = false }: RequestContext) {
  const fields = Object.entries({ ...own, ...extraBody }).filter(([, value]) => value && `${value}` !== "");
  const isSet = (names: RegExp) => fields.some(([name]) => names.test(name));
  const stops = hasStops || isSet(/^(stop|stop_sequences|stop_words|stop_token_ids|end_id)$/);
  return { hasStops: stops, isForced: stops || ignoreEos || isSet(/^(ignore_eos|min_(new_)?tokens|min_length)$/) };
}

function comparePrompts(own: number[], { promptIds, promptTokens = promptIds?.length }: GreedyAnswer) {
  if (promptTokens === undefined) return {};
  const changed = promptIds?.filter((id, at) => id !== own[at]).length ?? 0;
  return { serverPromptTokens: promptTokens, promptDiffers: promptTokens !== own.length || changed > DATE_TOKENS };
}

export class Scorer {
  readonly #reference: Reference;
  readonly #options: ScoringOptions;
  readonly #tokenizer: AnswerTokenizer;
  /** A request that is sent again mostly gets the same answer. */
  readonly #prefills = new Map<string, Promise<ScoredToken[]>>();

  constructor(reference: Reference, options: ScoringOptions) {
    this.#reference = reference;
    this.#options = options;
    this.#tokenizer = new AnswerTokenizer(reference);
  }

  /** The prompt's tokens, by the reference's tokenizer and chat template. */
  async encodePrompt({ prompt, api, fields: own }: BenchRequest): Promise<number[]> {
    if (prompt instanceof Int32Array) return [...prompt];
    const { routing, extraBody } = this.#options;
    const fields = { ...(routing && own), ...extraBody };
    const isChat = routing ? API_FORMS[apiFor(api, routing)] === "messages" : typeof prompt !== "string";
    if (isChat) return this.#reference.encodeChat(toMessages(prompt as Message[]), listTemplateVariables(fields));
    return this.#reference.encode(prompt as string, fields.add_special_tokens !== false);
  }

  /** Gives the reason instead, where the answer must be left out. */
  async score(answer: GreedyAnswer, mayHavePenalties: boolean): Promise<Score | string> {
    const { tolerance } = this.#options;
    const prompt = await this.encodePrompt(answer.request);
    if (prompt.length >= this.#reference.contextTokens) return "longer than the reference's context";
    const { hasStops, isForced } = readEnding(answer.request, this.#options);
    let tokens = await this.#tokenizer.recover(answer, hasStops);
    if (!tokens) return "with reasoning but no token ids";
    let scored = await this.#prefill(prompt, tokens.ids);
    // Servers may trim the blanks that an answer starts with.
    const [first] = scored;
    const [opening = "", blanks = ""] = /^(\s+).*/s.exec(first?.top[0]?.text ?? "") ?? [];
    if (tokens.source !== "ids" && !tokens.isGarbled && blanks && /^\S/.test(first?.text ?? "")) {
      const [head = "", ...rest] = answer.chunks;
      const chunks = opening === blanks ? [blanks, head, ...rest] : [blanks + head, ...rest];
      tokens = (await this.#tokenizer.recover({ ...answer, chunks }, hasStops)) as AnswerTokens;
      scored = await this.#prefill(prompt, tokens.ids);
    }
    const positions = listPositions(scored, tokens, tolerance, isForced);
    const isScoredToEnd = scored.length === tokens.ids.length && (tokens.isComplete || !isForced);
    const mayBeCut = answer.hasStopped && !hasStops && isScoredToEnd && !scored.at(-1)?.isSpecial;
    let defect: Score["defect"];
    if (tokens.isGarbled) defect = "garbled";
    else if (!isForced && scored.slice(0, -1).some(({ isEnd }) => isEnd)) defect = "ran-on";
    else if (mayBeCut && (await this.#wouldGoOn(prompt, tokens.ids))) defect = "cut-short";
    if (positions.length === 0 && !defect) return UNSCORED.empty;
    const wrong = positions.filter(({ gap }) => gap > tolerance);
    const { ids } = tokens;
    const isRepeat = ({ at, expected: { id } }: Position) => prompt.includes(id) || ids.slice(0, at).includes(id);
    return {
      hash: hash(prompt, defect ? [...ids, -1] : ids).slice(0, 8),
      promptTokens: prompt.length,
      ...comparePrompts(prompt, answer),
      source: tokens.source,
      tokens: positions.length,
      closeCalls: positions.filter(({ isCloseCall }) => isCloseCall).length,
      gaps: positions.flatMap(({ gap }) => (gap > 0 ? Math.ceil(1000 * gap) / 1000 : [])),
      firstWrong: wrong[0]?.at,
      avoidedRepeats: mayHavePenalties && !answer.tokenIds ? wrong.filter(isRepeat).length : undefined,
      defect,
      unscoredTokens: ids.length - scored.length || undefined,
      text: wrong[0] || defect || this.#options.savesText ? await this.#splitText(prompt, scored, wrong[0]) : undefined,
    };
  }

  /** Whether no end token is likely after the answer. Any token serves to get the scores of that position. */
  async #wouldGoOn(prompt: number[], ids: number[]): Promise<boolean> {
    const next = (await this.#prefill(prompt, [...ids, prompt[0] as number]))[ids.length];
    const [best, ...others] = next?.top.slice(0, TOP_TOKENS) ?? [];
    if (!best || best.isSpecial) return false;
    const end = others.find(({ isSpecial }) => isSpecial) ?? others.at(-1) ?? best;
    return best.logprob - end.logprob > this.#options.tolerance + (end.isSpecial ? CUT_SHORT_NATS : 0);
  }

  async #prefill(prompt: number[], ids: number[]): Promise<ScoredToken[]> {
    const answer = ids.slice(0, Math.min(this.#options.maxTokens, this.#reference.contextTokens - prompt.length));
    if (answer.length === 0) return [];
    const key = hash(prompt, answer);
    if (!this.#prefills.has(key)) this.#prefills.set(key, this.#reference.score(prompt, answer));
    return this.#prefills.get(key) as Promise<ScoredToken[]>;
  }

  async #splitText(prompt: number[], scored: ScoredToken[], wrong: Position | undefined) {
    const { savesText } = this.#options;
    const decode = async (ids: number[]) => (await this.#reference.decode(ids)) ?? "";
    const ids = scored.map(({ id }) => id);
    const at = wrong?.at ?? ids.length;
    const [shown = "", before = "", through = "", whole = ""] = await Promise.all(
      [prompt.slice(-SHOWN_PROMPT_TOKENS), ids.slice(0, at), ids.slice(0, at + 1), ids].map(decode),
    );
    // A token may be part of a character, which then is marked whole.
    const from = before.replace(/\uFFFD+$/, "").length;
    const to = Math.max(from, through.length);
    const text: AnswerText = {
      prompt: (prompt.length > SHOWN_PROMPT_TOKENS ? "..." : "") + shown,
      before: whole.slice(0, from),
      wrong: whole.slice(from, to) || (scored[at]?.text ?? ""),
      after: whole.slice(to),
      expected: wrong?.expected.text ?? "",
    };
    return savesText ? text : { ...text, toJSON: () => undefined };
  }
}

function hash(prompt: number[], answer: number[]): string {
  return createHash("sha256").update(`${prompt};${answer}`).digest("hex");
}
