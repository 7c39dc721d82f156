import { errorBody, response } from "./connection.ts";
import type { CompletionRequest } from "./request.ts";
import type { Fault, MockSettings } from "./settings.ts";
import { BODY_END, FAULT_MESSAGE, type ResponseEncoder, STREAM_HEAD, type Usage } from "./wire.ts";

/** One write. `atMs` counts from when the request got its slot. */
export interface Step {
  atMs: number;
  bytes?: Buffer;
  tokens: number;
  /** What happens once the bytes are written. An answer whose last step has none is left hanging. */
  next?: "finish" | "close" | "pause" | "stall";
}

export interface Plan {
  request: CompletionRequest;
  fault: Fault | undefined;
  promptTokens: number;
  cachedTokens: number | undefined;
}

const TOKENS_BEFORE_ERROR = 3;
const NO_FINISH: (Fault | undefined)[] = ["error-event", "silence", "no-finish", "disconnect"];

function countOutputTokens({ request, fault }: Plan): number {
  if (fault === "error-event") return Math.min(request.tokens, TOKENS_BEFORE_ERROR);
  return fault === "short" || fault === "disconnect" ? Math.ceil(request.tokens / 2) : request.tokens;
}

function pickFinishReason({ fault }: Plan): string {
  return fault === "short" ? "stop" : "length";
}

function buildUsage({ promptTokens, cachedTokens }: Plan, tokens: number): Usage {
  return {
    prompt_tokens: promptTokens,
    completion_tokens: tokens,
    total_tokens: promptTokens + tokens,
    prompt_tokens_details: cachedTokens === undefined ? undefined : { cached_tokens: cachedTokens },
  };
}

function ending(plan: Plan, wire: ResponseEncoder, settings: MockSettings): { bytes: Buffer[]; next: Step["next"] } {
  const { request, fault } = plan;
  if (fault === "silence") return { bytes: [], next: undefined };
  if (fault === "disconnect") return { bytes: [], next: "close" };
  if (fault === "no-finish") return { bytes: [BODY_END], next: "finish" };
  if (fault === "error-event") return { bytes: [wire.error, wire.done, BODY_END], next: "finish" };
  const usage =
    settings.usage === "last" && request.wantsUsage ? [wire.usage(buildUsage(plan, countOutputTokens(plan)))] : [];
  if (fault === "stay-open") return { bytes: [...usage, wire.done], next: undefined };
  return { bytes: [...usage, wire.done, BODY_END], next: "finish" };
}

function* streamed(plan: Plan, wire: ResponseEncoder, settings: MockSettings): Generator<Step> {
  const { request, fault } = plan;
  const { ttftMs, gapMs, tokensPerChunk, roleEventMs, usage } = settings;
  const length = countOutputTokens(plan);
  const chunks = Math.ceil(length / tokensPerChunk);
  const hold = fault === "pause" || fault === "stall" ? fault : undefined;
  const holdsAfter = Math.ceil(chunks / 2) - 1;
  let held: Buffer[] = [STREAM_HEAD];
  if (request.chat && roleEventMs !== undefined)
    yield { atMs: roleEventMs, bytes: Buffer.concat([...held.splice(0), wire.role]), tokens: 0 };
  if (hold && chunks === 1) yield { atMs: ttftMs, tokens: 0, next: hold };

  for (let chunk = 0; chunk < chunks - 1; chunk++) {
    const soFar = usage === "every" ? buildUsage(plan, (chunk + 1) * tokensPerChunk) : undefined;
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
  const finishReason = NO_FINISH.includes(fault) ? null : pickFinishReason(plan);
  const hasUsage = usage === "every" || (usage === "finish" && finishReason !== null);
  const last = wire.text(tokens, chunks === 1, finishReason, hasUsage ? buildUsage(plan, length) : undefined);
  const { bytes, next } = ending(plan, wire, settings);
  yield {
    atMs: ttftMs + (chunks - 1) * gapMs,
    bytes: Buffer.concat([...held, last, ...bytes]),
    tokens: fault === "buffer" ? length : tokens,
    next,
  };
}

function* unstreamed(plan: Plan, wire: ResponseEncoder, settings: MockSettings): Generator<Step> {
  const { fault } = plan;
  const tokens = countOutputTokens(plan);
  const atMs = settings.ttftMs + (Math.ceil(tokens / settings.tokensPerChunk) - 1) * settings.gapMs;
  if (fault === "pause" || fault === "stall") yield { atMs: atMs / 2, tokens: 0, next: fault };
  const bytes = wire.whole(
    tokens,
    pickFinishReason(plan),
    settings.usage === "none" ? undefined : buildUsage(plan, tokens),
  );
  if (fault === "error-event")
    yield { atMs, bytes: response(200, errorBody(500, FAULT_MESSAGE)), tokens, next: "finish" };
  else if (NO_FINISH.includes(fault))
    yield { atMs, bytes: bytes.subarray(0, -1), tokens, next: fault === "silence" ? undefined : "close" };
  else yield { atMs, bytes, tokens, next: "finish" };
}

/** What the mock writes for a request, and when. */
export function buildScript(plan: Plan, wire: ResponseEncoder, settings: MockSettings): Iterator<Step> {
  const only = (atMs: number, bytes: Buffer) => [{ atMs, bytes, tokens: 0, next: "finish" } as const].values();
  const { status, ttftMs } = settings;
  switch (plan.fault) {
    case "hang":
      return [].values();
    case "http-error":
      return only(0, response(status, errorBody(status, FAULT_MESSAGE)));
    case "empty-body":
      return only(ttftMs, plan.request.stream ? Buffer.concat([STREAM_HEAD, BODY_END]) : response(200, ""));
    default:
      return (plan.request.stream ? streamed : unstreamed)(plan, wire, settings);
  }
}
