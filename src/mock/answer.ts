// What the mock says, whichever API carries it.
import { exampleOf, wrongExampleOf } from "./example.ts";
import type { MockRequest } from "./request.ts";
import type { Fault, MockSettings } from "./settings.ts";

/** A run of tokens of one kind. */
export interface Section {
  kind: "reasoning" | "answer" | "call";
  tokens: number;
  /** The text of its tokens from `from` up to `to`. */
  text(from: number, to: number): string;
  /** The tool of a call. */
  name?: string | undefined;
}

export interface Answer {
  sections: Section[];
  tokens: number;
  finish: "length" | "stop" | "tool_calls";
}

/** The tokens of one write. */
export interface Chunk {
  section: Section;
  text: string;
  tokens: number;
  /** It is the first of its section. */
  opens: boolean;
}

const TOKENS_BEFORE_ERROR = 3;
const JSON_TOKEN = /.{1,4}/gsu;

export const wholeText = (section: Section) => section.text(0, section.tokens);

function repeated(kind: Section["kind"], tokens: number, token: string): Section {
  return { kind, tokens, text: (from, to) => token.repeat(to - from) };
}

function jsonSection(kind: Section["kind"], schema: unknown, fault: Fault | undefined, name?: string): Section {
  const json = fault === "bad-output" ? wrongExampleOf(schema) : JSON.stringify(exampleOf(schema) ?? null);
  const pieces = json.match(JSON_TOKEN) ?? [];
  return { kind, tokens: pieces.length, text: (from, to) => pieces.slice(from, to).join(""), name };
}

function reasoningSections({ api, tokens }: MockRequest, { reasoning, thinkTags, tokenText }: MockSettings): Section[] {
  if (!reasoning || api === "completions") return [];
  const count = reasoning === true ? tokens : reasoning;
  if (!thinkTags) return [repeated("reasoning", count, tokenText)];
  const tokenAt = (at: number) => (at === 0 ? "<think>" : at === count - 1 ? "</think>" : tokenText);
  const text = (from: number, to: number) => Array.from({ length: to - from }, (_, at) => tokenAt(from + at)).join("");
  return [{ kind: "answer", tokens: count, text }];
}

function countAllowed({ tokens }: MockRequest, fault: Fault | undefined): number {
  if (fault === "error-event") return Math.min(tokens, TOKENS_BEFORE_ERROR);
  return fault === "short" || fault === "disconnect" ? Math.ceil(tokens / 2) : tokens;
}

/** Plain text runs to the limit. A tool call or a JSON answer ends when it is complete. */
export function composeAnswer(request: MockRequest, fault: Fault | undefined, settings: MockSettings): Answer {
  const { tool, answerSchema } = request;
  let last = repeated("answer", Number.POSITIVE_INFINITY, settings.tokenText);
  if (tool) last = jsonSection("call", tool.schema, fault, tool.name);
  else if (answerSchema) last = jsonSection("answer", answerSchema, fault);
  const allowed = countAllowed(request, fault);
  const sections: Section[] = [];
  let wanted = 0;
  for (const section of [...reasoningSections(request, settings), last]) {
    const { kind, tokens, text, name } = section;
    if (wanted < allowed) sections.push({ kind, tokens: Math.min(tokens, allowed - wanted), text, name });
    wanted += tokens;
  }
  const finish = wanted <= allowed ? (tool ? "tool_calls" : "stop") : fault === "short" ? "stop" : "length";
  return { sections, tokens: Math.min(wanted, allowed), finish };
}

/** How many decode steps the answer takes. */
export function countSteps({ sections }: Answer, { tokensPerChunk }: MockSettings): number {
  return sections.reduce((steps, { tokens }) => steps + Math.ceil(tokens / tokensPerChunk), 0);
}

/** Yields each step's chunk, or undefined for a step whose tokens are held back. */
export function* chunksOf({ sections }: Answer, settings: MockSettings): Generator<Chunk | undefined> {
  for (const section of sections) {
    const isHeld = section.kind === "call" && settings.wholeToolCalls;
    for (let from = 0; from < section.tokens; from += settings.tokensPerChunk) {
      const to = Math.min(section.tokens, from + settings.tokensPerChunk);
      const start = isHeld ? 0 : from;
      if (isHeld && to < section.tokens) yield undefined;
      else yield { section, text: section.text(start, to), tokens: to - start, opens: start === 0 };
    }
  }
}
