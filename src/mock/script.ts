import { type Answer, chunksOf, composeAnswer, countSteps } from "./answer.ts";
import { chatEncoder } from "./apis/chat.ts";
import type { Encoder, Event, Plan } from "./apis/encoder.ts";
import { messagesEncoder } from "./apis/messages.ts";
import { poolingBody } from "./apis/pooling.ts";
import { responsesEncoder } from "./apis/responses.ts";
import { ApiError, type MockRequest } from "./request.ts";
import type { Fault, MockSettings } from "./settings.ts";
import { BODY_END, errorFields, errorResponse, frameEvents, response, streamHead } from "./wire.ts";

/** One write. `atMs` counts from when the request got its slot. */
export interface Step {
  atMs: number;
  bytes?: Buffer;
  tokens: number;
  /** What happens once the bytes are written. An answer whose last step has none is left hanging. */
  next?: "finish" | "close" | "pause" | "stall";
}

const ENCODERS = {
  chat: chatEncoder,
  completions: chatEncoder,
  responses: responsesEncoder,
  messages: messagesEncoder,
};
const FAULT_MESSAGE = "The mock failed this request on purpose.";
const NO_FINISH: (Fault | undefined)[] = ["error-event", "silence", "no-finish", "disconnect"];

const idHeader = ({ id, request }: Plan) => ({ [request.api === "messages" ? "request-id" : "x-request-id"]: id });

/** For each mock, by API and model: the bytes of each step of a plain answer but the last. */
const sharedChunks = new WeakMap<MockSettings, Map<string, Buffer[]>>();
const MOST_SHARED_STEPS = 16_384;

/** Plain answers differ only at their ends, so the rest is encoded once. */
function findSharedChunks(
  { api, model, tool, answerSchema }: MockRequest,
  settings: MockSettings,
): Buffer[] | undefined {
  if (tool || answerSchema || settings.usage === "every") return undefined;
  const byKey = sharedChunks.get(settings) ?? new Map<string, Buffer[]>();
  const key = `${api} ${model}`;
  sharedChunks.set(settings, byKey.set(key, byKey.get(key) ?? []));
  return byKey.get(key);
}

function ending(fault: Fault | undefined, encoder: Encoder): { events: Event[]; next: Step["next"] } {
  if (fault === "silence") return { events: [], next: undefined };
  if (fault === "disconnect") return { events: [], next: "close" };
  if (fault === "no-finish") return { events: [], next: "finish" };
  if (fault === "error-event") return { events: encoder.error(FAULT_MESSAGE), next: "finish" };
  return { events: encoder.closing(), next: fault === "stay-open" ? undefined : "finish" };
}

function* streamed(plan: Plan, answer: Answer, encoder: Encoder, settings: MockSettings): Generator<Step> {
  const { request, fault } = plan;
  const { ttftMs, gapMs, roleEventMs, framing } = settings;
  const steps = countSteps(answer, settings);
  const hold = fault === "pause" || fault === "stall" ? fault : undefined;
  const holdsAfter = Math.ceil(steps / 2) - 1;
  const held = [streamHead(idHeader(plan)), frameEvents(encoder.opening(), framing)];
  if (request.api !== "completions" && roleEventMs !== undefined)
    yield { atMs: roleEventMs, bytes: Buffer.concat(held.splice(0)), tokens: 0 };
  if (hold && steps === 1) yield { atMs: ttftMs, tokens: 0, next: hold };

  let [step, soFar, written] = [-1, 0, 0];
  const shared = findSharedChunks(request, settings);
  for (const chunk of chunksOf(answer, settings)) {
    const atMs = ttftMs + ++step * gapMs;
    const isLast = step === steps - 1;
    let next: Step["next"] = step === holdsAfter ? hold : undefined;
    if (!chunk) {
      if (next) yield { atMs, tokens: 0, next };
      continue;
    }
    soFar += chunk.tokens;
    const isShared = shared && (step === 0 || !chunk.opens) && !isLast && step < MOST_SHARED_STEPS;
    let bytes = isShared ? shared[step] : undefined;
    if (bytes && !chunk.opens) encoder.skip?.();
    else {
      // The encoder must see a section open, even where the bytes are known.
      const events = encoder.chunk(chunk, soFar, isLast && !NO_FINISH.includes(fault));
      bytes ??= frameEvents(events, framing);
    }
    if (isShared) shared[step] = bytes;
    if (isLast) {
      const end = ending(fault, encoder);
      next = end.next;
      bytes = Buffer.concat([bytes, frameEvents(end.events, framing), ...(next === "finish" ? [BODY_END] : [])]);
    } else if (fault === "buffer") {
      held.push(bytes);
      continue;
    }
    if (held.length > 0) bytes = Buffer.concat([...held.splice(0), bytes]);
    yield { atMs, bytes, tokens: soFar - written, next };
    written = soFar;
  }
}

function* unstreamed(plan: Plan, body: string, tokens: number, atMs: number): Generator<Step> {
  const { fault, request } = plan;
  if (fault === "pause" || fault === "stall") yield { atMs: atMs / 2, tokens: 0, next: fault };
  const sent = fault === "error-event" ? JSON.stringify(errorFields(500, FAULT_MESSAGE, request.api)) : body;
  const bytes = response(200, sent, idHeader(plan));
  if (fault !== "error-event" && NO_FINISH.includes(fault))
    yield { atMs, bytes: bytes.subarray(0, -1), tokens, next: fault === "silence" ? undefined : "close" };
  else yield { atMs, bytes, tokens, next: "finish" };
}

/** What the mock writes for a request, and when. */
export function buildScript(plan: Plan, settings: MockSettings): Iterator<Step> {
  const only = (atMs: number, bytes: Buffer) => [{ atMs, bytes, tokens: 0, next: "finish" } as const].values();
  const { status, ttftMs, gapMs } = settings;
  const { request, fault } = plan;
  const { api, stream } = request;
  if (fault === "hang") return [].values();
  if (fault === "http-error") return only(0, errorResponse(new ApiError(status, FAULT_MESSAGE), api, idHeader(plan)));
  if (fault === "empty-body")
    return only(ttftMs, stream ? Buffer.concat([streamHead({}), BODY_END]) : response(200, ""));
  if (api === "embeddings" || api === "rerank") return unstreamed(plan, poolingBody(plan, settings), 0, ttftMs);
  const answer = composeAnswer(request, fault, settings);
  const encoder = ENCODERS[api](plan, answer, settings);
  if (stream) return streamed(plan, answer, encoder, settings);
  const atMs = ttftMs + (countSteps(answer, settings) - 1) * gapMs;
  return unstreamed(plan, JSON.stringify(encoder.whole()), answer.tokens, atMs);
}
