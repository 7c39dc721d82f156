// Splits a reply into answer, reasoning and tool calls as its tokens arrive, following a response template.
import type { TokenizerInfo } from "../text/vocabulary.ts";
import { JsonTracker } from "./json.ts";
import { type Coroutine, type Match, Matcher, mayStartWith, type Regex } from "./regex.ts";
import type { ReplyField } from "./response-template.ts";
import { toToolCalls } from "./tool-calls.ts";
import type { ReplyParts, Tool, ToolCall } from "./types.ts";

export interface ReplySpec {
  fields: readonly ReplyField[];
  /** What the prompt already holds of the assistant's turn, such as `<think>`. It is parsed but not given out. */
  prefix: string;
  tools: readonly Tool[];
  /** Calls beyond this many come back as text. */
  maxCalls: number;
}

const SPACE = /\s/;

/** Collects the answer or the reasoning. Whitespace is held back, because next to a marker it is only layout. */
class TextSink {
  unread = "";
  /** Whether there has been anything but whitespace. */
  started = false;
  #space = "";
  #afterMarker = false;

  /** `char` is empty where it belongs to the prompt. */
  write(char: string, isSpace: boolean, holdSpace: boolean): void {
    if (isSpace && (holdSpace || !this.started)) {
      this.#space += char;
      return;
    }
    this.unread += (this.started || !this.#afterMarker ? this.#space : "") + char;
    [this.#space, this.started, this.#afterMarker] = ["", true, false];
  }

  /** If more text follows, `separator` replaces the held whitespace. */
  noteMarker(separator = this.#space): void {
    [this.#space, this.#afterMarker] = [separator, true];
  }

  finish(): void {
    if (!this.#afterMarker) this.unread += this.#space;
  }

  take(): string {
    const { unread } = this;
    this.unread = "";
    return unread;
  }
}

/**
 * The parsing reads one character at a time and is a coroutine, which pauses whenever it needs more text. So its
 * results cannot depend on how the text was split.
 */
export class ReplyParser {
  readonly #spec: ReplySpec;
  readonly #input = { chars: [] as string[], ended: false };
  readonly #matcher = new Matcher(this.#input);
  readonly #parsing = this.#parse();
  readonly #prefixLength: number;
  /** The positions of special tokens' characters. Markers can match them, but text leaves them out. */
  readonly #special = new Set<number>();
  readonly #sinks = { content: new TextSink(), reasoning: new TextSink() };
  readonly #opened = new Set<ReplyField>();
  /** Where each delimiter last matched an empty text. Matching there again would loop forever. */
  readonly #emptyMatches = new Map<Regex, number>();
  readonly #tokenStarts: number[] = [];
  readonly #reasoningSpans: [start: number, end: number][] = [];
  #at = 0;
  /** Where the stop token begins. Undefined unless the model ended the reply itself. */
  #stopAt: number | undefined;
  #unreadCalls: ToolCall[] = [];
  #callCount = 0;

  constructor(spec: ReplySpec) {
    this.#spec = spec;
    this.#prefixLength = [...spec.prefix].length;
    this.#append(spec.prefix, false);
    this.#parsing.next();
  }

  /** Counts the tokens from each opening marker to its closing one. It is final after `finish`. */
  get reasoningTokens(): number {
    let span = 0;
    const spans = this.#reasoningSpans;
    return this.#tokenStarts.filter((at) => {
      while (at >= (spans[span]?.[1] ?? Number.POSITIVE_INFINITY)) span++;
      return at >= (spans[span]?.[0] ?? Number.POSITIVE_INFINITY);
    }).length;
  }

  /** Takes one token: the text that it released, and then its own text if it is a special token. */
  push(text: string, specialText = ""): ReplyParts {
    this.#tokenStarts.push(this.#input.chars.length);
    this.#append(text, false);
    this.#append(specialText, true);
    return this.#advance();
  }

  /** `stopText` is the special token that ended the reply: empty if there was none, and undefined if it was cut off. */
  finish(text: string, stopText: string | undefined): ReplyParts {
    this.#append(text, false);
    if (stopText !== undefined) this.#stopAt = this.#input.chars.length;
    this.#append(stopText ?? "", true);
    this.#input.ended = true;
    return this.#advance();
  }

  #append(text: string, special: boolean): void {
    const { chars } = this.#input;
    for (const char of text) {
      if (special) this.#special.add(chars.length);
      chars.push(char);
    }
  }

  #advance(): ReplyParts {
    this.#parsing.next();
    const reasoning = this.#sinks.reasoning.take();
    const toolCalls = this.#unreadCalls;
    if (toolCalls.length > 0) this.#unreadCalls = [];
    return {
      text: this.#sinks.content.take(),
      ...(reasoning !== "" && { reasoning }),
      ...(toolCalls.length > 0 && { toolCalls }),
    };
  }

  *#parse(): Coroutine<void> {
    const { fields } = this.#spec;
    const outside = fields.find(({ open }) => !open);
    const outsideSink = this.#sinks[outside?.role === "reasoning" ? "reasoning" : "content"];
    const mayOpen = (field: ReplyField) =>
      field.open !== undefined &&
      (field.repeats || !this.#opened.has(field)) &&
      !(field.precedesAnswer && this.#sinks.content.started);
    let lastRegionEnd = 0;
    while (true) {
      const openable = fields.filter(mayOpen);
      const found = yield* this.#matchHere([...openable.map(({ open }) => open), outside?.close]);
      if (found) {
        const field = openable[found.index];
        this.#at = found.match.end;
        if (!field) continue;
        yield* this.#readRegion(field, found.match);
        lastRegionEnd = this.#at;
      } else if (this.#at === this.#input.chars.length) break;
      else if (outside) this.#write(outsideSink, this.#at++, outside.strip && openable.length > 0);
      else this.#at++;
    }
    // With no field for it, the text outside regions is markup. At the end it is a reply that ignored the format.
    const cutInMarkup = this.#stopAt === undefined && [...this.#special].some((at) => at >= lastRegionEnd);
    if (!outside && !cutInMarkup) for (let at = lastRegionEnd; at < this.#at; at++) this.#write(outsideSink, at, false);
    this.#sinks.content.finish();
  }

  *#readRegion(field: ReplyField, open: Match): Coroutine<void> {
    this.#opened.add(field);
    this.#sinks.content.noteMarker();
    if (field.role === "toolCalls") yield* this.#readCalls(field, open);
    else {
      const sink = this.#sinks[field.role];
      if (field.strip) sink.noteMarker(field.join);
      else sink.started = true;
      yield* this.#readBody(field, (at) => this.#write(sink, at, field.strip));
      if (field.role === "reasoning") this.#reasoningSpans.push([open.start, this.#at]);
    }
  }

  *#readCalls(field: ReplyField, open: Match): Coroutine<void> {
    const { chars } = this.#input;
    const json = field.dialect && new JsonTracker(field.dialect);
    const close = yield* this.#readBody(field, (at) => json?.push(chars[at] as string), json);
    if ((close?.start ?? this.#at) < this.#prefixLength) return;
    const end = Math.min(this.#at, this.#stopAt ?? this.#at);
    // A model may stop without its closing marker. Only JSON shows by itself that no argument is missing.
    const whole = close || (this.#stopAt !== undefined && field.isJson);
    const body = chars.slice(open.end, close?.start ?? end).join("");
    const value = whole ? field.parse(body, { ...open.groups, ...close?.groups }) : undefined;
    const calls = toToolCalls(value, this.#spec.tools, field);
    if (calls && this.#callCount + calls.length <= this.#spec.maxCalls) {
      this.#callCount += calls.length;
      for (const call of calls) this.#unreadCalls.push(call);
    } else {
      // The markers stay, since without them the call could not be read.
      for (let at = open.start; at < end; at++) this.#write(this.#sinks.content, at, true, true);
    }
  }

  /** Passes on each position up to the region's end. Gives the closing match, or undefined if the text ran out. */
  *#readBody({ close }: ReplyField, read: (at: number) => void, json?: JsonTracker): Coroutine<Match | undefined> {
    const { chars } = this.#input;
    while (true) {
      if (!close && json?.complete) return { start: this.#at, end: this.#at, groups: {} };
      while (this.#at === chars.length && !this.#input.ended) yield;
      const mayClose = close && !json?.inString && mayStartWith(close, chars[this.#at] ?? "");
      const found = mayClose && (yield* this.#matchHere([close]));
      if (found) {
        this.#at = found.match.end;
        return found.match;
      }
      if (this.#at === chars.length) return undefined;
      read(this.#at++);
    }
  }

  /** Gives the longest match at the current position. Without one, there is a character to read or the text has ended. */
  *#matchHere(delimiters: (Regex | undefined)[]): Coroutine<{ index: number; match: Match } | undefined> {
    const at = this.#at;
    while (at === this.#input.chars.length && !this.#input.ended) yield;
    let best: { index: number; match: Match } | undefined;
    for (const [index, regex] of delimiters.entries()) {
      const match = regex && (yield* this.#matcher.matchAt(regex, at));
      if (!match || (match.end === at && this.#emptyMatches.get(regex) === at)) continue;
      if (!best || match.end > best.match.end) best = { index, match };
    }
    if (best?.match.end === at) this.#emptyMatches.set(delimiters[best.index] as Regex, at);
    return best;
  }

  #write(sink: TextSink, at: number, holdSpace: boolean, withSpecial = false): void {
    if (!withSpecial && this.#special.has(at)) return;
    const char = this.#input.chars[at] as string;
    sink.write(at < this.#prefixLength ? "" : char, SPACE.test(char), holdSpace);
  }
}

/** Feeds a parser from the detokenizer, whose text leaves out the special tokens that many markers are. */
export class TokenReplyParser {
  /** Everything that `add` and `finish` have given. */
  readonly whole: ReplyParts & { reasoningTokens?: number } = { text: "" };
  readonly #parser: ReplyParser;
  readonly #hasReasoning: boolean;
  readonly #specialTokens: ReadonlyMap<number, string>;
  readonly #stopTokenIds: readonly number[];
  #stopText = "";

  constructor(
    spec: ReplySpec,
    { specialTokens }: Pick<TokenizerInfo, "specialTokens">,
    stopTokenIds: readonly number[],
  ) {
    this.#parser = new ReplyParser(spec);
    this.#hasReasoning = spec.fields.some(({ role }) => role === "reasoning");
    this.#specialTokens = specialTokens;
    this.#stopTokenIds = stopTokenIds;
  }

  add(tokenId: number, text: string): ReplyParts {
    const special = this.#specialTokens.get(tokenId) ?? "";
    // A stop token must wait for the text that the detokenizer still holds.
    const stops = this.#stopTokenIds.includes(tokenId);
    this.#stopText = stops ? special : "";
    return this.#record(this.#parser.push(text, stops ? "" : special));
  }

  /** `stopped` is false if the reply was cut off. */
  finish(text: string, stopped: boolean): ReplyParts {
    const parts = this.#record(this.#parser.finish(text, stopped ? this.#stopText : undefined));
    if (this.#hasReasoning) this.whole.reasoningTokens = this.#parser.reasoningTokens;
    return parts;
  }

  #record(parts: ReplyParts): ReplyParts {
    appendParts(this.whole, parts);
    return parts;
  }
}

export function appendParts(target: ReplyParts, { text, reasoning, toolCalls }: ReplyParts): void {
  target.text += text;
  if (reasoning) target.reasoning = (target.reasoning ?? "") + reasoning;
  if (!toolCalls) return;
  target.toolCalls ??= [];
  for (const call of toolCalls) target.toolCalls.push(call);
}
