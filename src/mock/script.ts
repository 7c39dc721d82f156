import { errorBody, response } from "./connection.ts";
import type { Ask } from "./request.ts";
import type { Fault, MockSettings } from "./settings.ts";
import { BODY_END, FAULT_MESSAGE, STREAM_HEAD, type Usage, type Wire } from "./wire.ts";

/** One write. `atMs` counts from when the request got its slot. */
export interface Step {
  atMs: number;
  bytes?: Buffer;
  tokens: number;
  /** What happens once the bytes are written. An answer whose last step has none is left hanging. */
  next?: "finish" | "close" | "pause" | "stall";
}

export interface Plan {
  ask: Ask;
  fault: Fault | undefined;
  promptTokens: number;
  cachedTokens: number | undefined;
}

const TOKENS_BEFORE_ERROR = 3;
const NO_FINISH: (Fault | undefined)[] = ["error-event", "silence", "no-finish", "disconnect"];

function lengthOf({ ask, fault }: Plan): number {
  if (fault === "error-event") return Math.min(ask.tokens, TOKENS_BEFORE_ERROR);
  return fault === "short" || fault === "disconnect" ? Math.ceil(ask.tokens / 2) : ask.tokens;
}

function finishReasonOf({ fault }: Plan): string {
  return fault === "short" ? "stop" : "length";
}

function usageOf({ promptTokens, cachedTokens }: Plan, tokens: number): Usage {
  return {
    prompt_tokens: promptTokens,
    completion_tokens: tokens,
    total_tokens: promptTokens + tokens,
    prompt_tokens_details: cachedTokens === undefined ? undefined : { cached_tokens: cachedTokens },
  };
}

function ending(plan: Plan, wire: Wire, settings: MockSettings): { bytes: Buffer[]; next: Step["next"] } {
  const { ask, fault } = plan;
  if (fault === "silence") return { bytes: [], next: undefined };
  if (fault === "disconnect") return { bytes: [], next: "close" };
  if (fault === "no-finish") return { bytes: [BODY_END], next: "finish" };
  if (fault === "error-event") return { bytes: [wire.error, wire.done, BODY_END], next: "finish" };
  const usage = settings.usage === "last" && ask.wantsUsage ? [wire.usage(usageOf(plan, lengthOf(plan)))] : [];
  if (fault === "stay-open") return { bytes: [...usage, wire.done], next: undefined };
  return { bytes: [...usage, wire.done, BODY_END], next: "finish" };
}

function* streamed(plan: Plan, wire: Wire, settings: MockSettings): Generator<Step> {
  const { ask, fault } = plan;
  const { ttftMs, gapMs, tokensPerChunk, roleEventMs, usage } = settings;
  const length = lengthOf(plan);
  const chunks = Math.ceil(length / tokensPerChunk);
  const hold = fault === "pause" || fault === "stall" ? fault : undefined;
  const holdsAfter = Math.ceil(chunks / 2) - 1;
  let held: Buffer[] = [STREAM_HEAD];
  if (ask.chat && roleEventMs !== undefined)
    yield { atMs: roleEventMs, bytes: Buffer.concat([...held.splice(0), wire.role]), tokens: 0 };
  if (hold && chunks === 1) yield { atMs: ttftMs, tokens: 0, next: hold };

  for (let chunk = 0; chunk < chunks - 1; chunk++) {
    const soFar = usage === "every" ? usageOf(plan, (chunk + 1) * tokensPerChunk) : undefined;
    let bytes = wire.text(tokensPerChunk, chunk === 0, null, soFar);
    if (fault === "buffer") {
      held.push(bytes);
      continue;
    }
    if (held.length > 0) [bytes, held] = [Buffer.concat([...held, bytes]), []];
    const next = chunk === holdsAfter ? hold : undefined;
    yield { atMs: ttftMs + chunk * gapMs, bytes, tokens: tokensPerChunk, next };
  }

  const tokens = length - (chunks - 1) * tokensPerChunk;
  const finishReason = NO_FINISH.includes(fault) ? null : finishReasonOf(plan);
  const hasUsage = usage === "every" || (usage === "finish" && finishReason !== null);
  const last = wire.text(tokens, chunks === 1, finishReason, hasUsage ? usageOf(plan, length) : undefined);
  const { bytes, next } = ending(plan, wire, settings);
  yield {
    atMs: ttftMs + (chunks - 1) * gapMs,
    bytes: Buffer.concat([...held, last, ...bytes]),
    tokens: fault === "buffer" ? length : tokens,
    next,
  };
}

function* unstreamed(plan: Plan, wire: Wire, settings: MockSettings): Generator<Step> {
  const { fault } = plan;
  const tokens = lengthOf(plan);
  const atMs = settings.ttftMs + (Math.ceil(tokens / settings.tokensPerChunk) - 1) * settings.gapMs;
  if (fault === "pause" || fault === "stall") yield { atMs: atMs / 2, tokens: 0, next: fault };
  const bytes = wire.whole(tokens, finishReasonOf(plan), settings.usage === "none" ? undefined : usageOf(plan, tokens));
  if (fault === "error-event")
    yield { atMs, bytes: response(200, errorBody(500, FAULT_MESSAGE)), tokens, next: "finish" };
  else if (NO_FINISH.includes(fault))
    yield { atMs, bytes: bytes.subarray(0, -1), tokens, next: fault === "silence" ? undefined : "close" };
  else yield { atMs, bytes, tokens, next: "finish" };
}

/** What the mock writes for a request, and when. */
export function scriptOf(plan: Plan, wire: Wire, settings: MockSettings): Iterator<Step> {
  const only = (atMs: number, bytes: Buffer) => [{ atMs, bytes, tokens: 0, next: "finish" } as const].values();
  const { status, ttftMs } = settings;
  switch (plan.fault) {
    case "hang":
      return [].values();
    case "http-error":
      return only(0, response(status, errorBody(status, FAULT_MESSAGE)));
    case "empty-body":
      return only(ttftMs, plan.ask.stream ? Buffer.concat([STREAM_HEAD, BODY_END]) : response(200, ""));
    default:
      return (plan.ask.stream ? streamed : unstreamed)(plan, wire, settings);
  }
}
