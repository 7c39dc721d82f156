// A record as the turns that a target can take, with their lengths.
import { InputError } from "../../errors.ts";
import type { Fields } from "../../json.ts";
import { API_FORMS, type Api, type PromptForm } from "../apis.ts";
import {
  type Conversation,
  DEFAULT_OUTPUT_TOKENS,
  type Inputs,
  type Message,
  type Turn,
} from "../datasets/conversation.ts";
import { isSystem, toMessages } from "../datasets/messages.ts";
import type { SkipReason } from "../datasets/skips.ts";
import { printable } from "../words.ts";
import { type LengthFilter, tooLong } from "./length-filter.ts";
import { estimateTokens, findSystemField, piecesIn, TURN_BREAK, textsIn, toolsText } from "./prompt-text.ts";
import { countTokens } from "./synthetic-prompt.ts";
import type { TurnSpec, WorkloadOptions } from "./types.ts";

export interface MeasureOptions extends WorkloadOptions {
  /** The file names several APIs, so each record keeps its own. */
  keepsRoutes?: boolean;
  /** In plain text, ShareGPT's system turns are passed over, as other tools pass them over. */
  skipsSystem?: boolean;
}

export interface Measured {
  turnSpecs: TurnSpec[];
  /** The record's own turn for each of them. */
  turns: Turn[];
  /** What the target's form has no place for, such as `roles` or `tools`. */
  lost: Set<string>;
  /** Turns that `--turns` allows were dropped for their length. */
  isCutShort: boolean;
}

/** A turn with all that its request is made of. */
interface FullTurn extends Turn {
  /** It starts a prompt, so `prompt` has the history too. */
  opens: boolean;
  api: Api | undefined;
}

const MEDIA_PART = /image|audio|video|file|document/;
/** The request fields that mean something to embeddings and rerank. */
const INPUTS_FIELDS =
  /^(model|dimensions|encoding_format|input_type|top_n|return_documents|truncate_.*|user|priority)$/;

const isInputs = (prompt: Turn["prompt"]): prompt is Inputs => typeof prompt === "object" && !Array.isArray(prompt);

/** Where only one request is sent, it runs through the first tool calls and their results, up to the answer. */
function joinFirstExchange(turns: Turn[]): Turn {
  const end = turns.findIndex(({ followsToolCall }, at) => at > 0 && !followsToolCall);
  const exchange = end < 0 ? turns : turns.slice(0, end);
  const [first, last] = [turns[0], exchange.at(-1)] as [Turn, Turn];
  if (first === last) return first;
  return { ...first, prompt: exchange.flatMap(({ prompt }) => toMessages(prompt)), answer: last.answer };
}

function listTurns(rows: Conversation[], { turns: given, form, skipsSystem }: MeasureOptions): FullTurn[] {
  const limit = given ?? (rows.length > 1 ? Infinity : 1);
  const listed = rows.flatMap((row, rowAt) => {
    const isPlainText = skipsSystem && form !== "messages";
    const history = isPlainText ? row.history.filter((message) => !isSystem(message)) : row.history;
    const turns = limit === 1 || form === "inputs" ? [joinFirstExchange(row.turns)] : row.turns;
    return turns.map((turn, at): FullTurn => {
      const isWhole = rowAt === 0 || !row.continues || form === "inputs";
      const hasHistory = at === 0 && history.length > 0;
      const fields = turn.fields ? { ...row.fields, ...turn.fields } : row.fields;
      const delayMs = turn.delayMs ?? (at === 0 ? rows[rowAt - 1]?.delayAfterMs : undefined);
      return {
        ...turn,
        ...(hasHistory && { prompt: [...history, ...toMessages(turn.prompt)] }),
        ...(fields && { fields }),
        ...(delayMs !== undefined && { delayMs }),
        opens: at === 0 && isWhole,
        api: row.api,
      };
    });
  });
  return listed.slice(0, limit);
}

/** A record keeps its API, and that API's form, unless the target takes it only as another kind of text. */
function chooseForm(api: Api | undefined, { form = "ids", keepsRoutes }: MeasureOptions): [PromptForm, Api?] {
  if (api === undefined) return [form];
  const own = API_FORMS[api];
  if (own === "inputs" && form === "ids") {
    throw new InputError(
      `The dataset has ${api} requests, and the engine only generates. Send them with "llmbench stress".`,
    );
  }
  if (own === form || own === "inputs" || form === "inputs" || (keepsRoutes && form !== "ids")) return [own, api];
  return [form];
}

/** The texts of messages, for a target that takes nothing else. Without its images, a request is other work. */
function flatten(messages: Message[], lost: Set<string>): string[] {
  for (const { role, content, tool_calls } of messages) {
    if (role !== "user" || messages.length > 1) lost.add("roles");
    if (tool_calls) lost.add("tool calls");
    const media = Array.isArray(content) ? content.find(({ type }) => MEDIA_PART.test(type)) : undefined;
    if (media) {
      throw new InputError(
        `The dataset has parts of type ${printable(media.type, 40)}, and this target takes only text. ` +
          'Send it with "llmbench stress" to a chat route.',
      );
    }
    if (Array.isArray(content) && content.some(({ text }) => text === undefined)) lost.add("parts with no text");
  }
  return textsIn(messages);
}

function keepFields({ fields = {}, api }: FullTurn, form: PromptForm, keptApi: Api | undefined, lost: Set<string>) {
  // OpenAI's chat and completions spell their fields alike, and the target refuses those that it can't carry.
  const isSpelledAlike = api === undefined || api === "chat" || api === "completions";
  const isKept = (name: string) => {
    if (keptApi !== undefined) return true;
    return form === "inputs" ? INPUTS_FIELDS.test(name) : form !== "ids" && (isSpelledAlike || name === "model");
  };
  const kept: Fields = {};
  for (const [name, value] of Object.entries(fields)) {
    if (isKept(name)) kept[name] = value;
    else if (name !== findSystemField(api)) lost.add(`"${name}"`);
  }
  return Object.keys(kept).length > 0 ? kept : undefined;
}

/** The turn in the target's form. Where that is ids, its content is still text. */
function shapeTurn(turn: FullTurn, options: MeasureOptions, lost: Set<string>) {
  const [form, api] = chooseForm(turn.api, options);
  const fields = keepFields(turn, form, api, lost);
  const shaped = { ...(api && { api }), ...(fields && { fields }) };
  if (turn.api === "completions" && form === "messages") lost.add("the completions route");
  else if (turn.api === "chat" && !api) lost.add("the chat route");
  if (isInputs(turn.prompt)) return { ...shaped, content: turn.prompt };
  if (form === "messages") return { ...shaped, content: turn.prompt };
  const messages = toMessages(turn.prompt);
  const system = turn.fields?.[findSystemField(turn.api) ?? ""] as string | undefined;
  const texts = flatten(system ? [{ role: "system", content: system }, ...messages] : messages, lost);
  // AIPerf's `texts` are a batch.
  const inputs = messages.length === 1 ? texts : [texts.join(TURN_BREAK)];
  return { ...shaped, content: form === "inputs" ? { inputs } : texts.join(TURN_BREAK) };
}

/** A server's limit holds for each input, with the query before it, and not for their sum. */
async function measureInputs({ inputs, query }: Inputs, { tokenizer }: MeasureOptions) {
  const count = async (input: Inputs["inputs"][number]) => {
    if (typeof input !== "string") return input.length;
    return (await tokenizer?.encode(input, { addSpecialTokens: true }))?.length ?? estimateTokens(input);
  };
  const queryTokens = query === undefined ? 0 : await count(query);
  let [inputTokens, longest] = [0, 0];
  for (const input of inputs) {
    const tokens = queryTokens + (await count(input));
    [inputTokens, longest] = [inputTokens + tokens, Math.max(longest, tokens)];
  }
  return { inputTokens, longest, ids: undefined };
}

async function measureText(shaped: Omit<TurnSpec, `${string}putTokens`>, turn: FullTurn, options: MeasureOptions) {
  const { content, fields, api } = shaped;
  const preamble = turn.opens ? [toolsText(fields) || [], fields?.[findSystemField(api) ?? ""]] : [];
  const text = [...piecesIn([preamble, content])].filter((piece) => typeof piece === "string").join(TURN_BREAK);
  const lead = !turn.opens && (options.form ?? "ids") === "ids" ? TURN_BREAK : "";
  const ids = await options.tokenizer?.encode(lead + text, { addSpecialTokens: turn.opens });
  const inputTokens = ids?.length ?? turn.promptTokens ?? estimateTokens(text);
  return { inputTokens, longest: inputTokens, ids };
}

async function countAnswerTokens({ answer, outputTokens }: Turn, { tokenizer }: WorkloadOptions): Promise<number> {
  if (outputTokens !== undefined || answer === undefined) return outputTokens ?? DEFAULT_OUTPUT_TOKENS;
  return tokenizer ? Math.max(1, await countTokens(tokenizer, answer)) : estimateTokens(answer);
}

/** `rows` is one record, or those of a session. Later turns are kept as far as they fit. */
export async function measureConversation(
  rows: Conversation[],
  filter: LengthFilter,
  options: MeasureOptions,
): Promise<Measured | SkipReason> {
  const { form = "ids", maxTokens, speed = 1 } = options;
  const measured: Measured = { turnSpecs: [], turns: [], lost: new Set(), isCutShort: false };
  let room = filter.maxTotalLen;
  for (const turn of listTurns(rows, options)) {
    const isFirst = measured.turns.length === 0;
    const shaped = shapeTurn(turn, options, measured.lost);
    const { content } = shaped;
    const { inputTokens, longest, ids } = await (isInputs(content)
      ? measureInputs(content, options)
      : measureText(shaped, turn, options));
    if (isFirst && (content === "" || (isInputs(content) && content.inputs.length === 0))) return "not-text";
    if (isFirst && inputTokens < filter.minTokens) return "prompt-too-short";
    // The answer of a prompt that is too long is not worth tokenizing.
    const hasOutput = !isInputs(content) && inputTokens <= filter.maxPromptLen;
    const outputTokens = hasOutput ? (maxTokens ?? (await countAnswerTokens(turn, options))) : 0;
    const isBrief = isFirst && maxTokens === undefined && hasOutput && outputTokens < filter.minTokens;
    if (turn.opens) room = filter.maxTotalLen;
    const fault = isBrief ? "answer-too-short" : tooLong({ ...filter, maxTotalLen: room }, longest, outputTokens);
    if (fault) return isFirst ? fault : { ...measured, isCutShort: true };
    room -= inputTokens + outputTokens;
    measured.turns.push(turn);
    measured.turnSpecs.push({
      ...shaped,
      ...(form === "ids" && { content: ids as Int32Array }),
      inputTokens,
      outputTokens,
      ...(!isFirst && turn.opens && { standsAlone: true }),
      ...(!isFirst && turn.delayMs !== undefined && { delayMs: turn.delayMs / speed }),
      ...(turn.followsToolCall && { followsToolCall: true }),
    });
  }
  return measured;
}
