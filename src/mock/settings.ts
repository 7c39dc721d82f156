/** What can go wrong with a request, in the words of `mock --help`. */
export const FAULTS = {
  "http-error": "an error status, --status",
  "error-event": "three tokens, then an error event, inside status 200",
  "empty-body": "status 200 and nothing else",
  hang: "no answer at all",
  silence: "every token, then silence",
  "no-finish": "every token, then the body ends with no finish reason",
  disconnect: "half the tokens, then the connection closes",
  "stay-open": "a whole answer, but the stream stays open after [DONE]",
  short: "half the tokens, embeddings or scores asked for",
  "bad-output": "a tool call or JSON answer that breaks its schema",
  cached: "the usage says that the whole prompt came from the prefix cache",
  buffer: "the whole answer at once, when its last token is due",
  pause: "the stream stops halfway for --hold, and counts as preempted",
  stall: "when the stream is halfway, the whole server stops for --hold",
} as const;
export type Fault = keyof typeof FAULTS;

export const USAGE_PLACES = ["last", "finish", "every", "none"] as const;
export const FRAMINGS = ["crlf", "comments", "no-space", "split"] as const;

export interface MockSettings {
  host: string;
  /** 0 takes any free port. */
  port: number;
  models: string[];
  apiKey?: string;
  /** From when a request gets a slot to its first chunk. */
  ttftMs: number;
  /** The time between chunks. */
  gapMs: number;
  /** The length of every answer. Without it, the request's own limit, or else 100. */
  tokens?: number;
  tokensPerChunk: number;
  tokenText: string;
  /** How many requests generate at once. The others wait their turn. */
  slots?: number;
  /** Remembers prompts, and reports hits in the usage and the metrics. */
  prefixCache?: boolean;
  /** Whether /metrics exists. */
  metrics: boolean;
  /** When a chat stream sends an event with only the role. Without it, the role comes with the first token. */
  roleEventMs?: number;
  /** How many of a chat answer's first tokens are reasoning. True is all of them. */
  reasoning?: boolean | number;
  /** Reasoning goes in the content between `<think>` tags, as from a server with no reasoning parser. */
  thinkTags?: boolean;
  /** A tool call is held back until it is complete. */
  wholeToolCalls?: boolean;
  /** Reports speculative decoding with drafts of this length. Each chunk is a step. */
  draftTokens?: number;
  /** The length of an embedding. */
  dimensions: number;
  /** Requests past this many in a second get 429, with `Retry-After`. */
  rateLimit?: number;
  /** In a last event with no choices, if the request asks; on the finishing event; on every event; or nowhere. */
  usage: (typeof USAGE_PLACES)[number];
  framing: (typeof FRAMINGS)[number][];
  fault?: Fault;
  /** The fault spares this many requests, then strikes one in `faultEvery`, at most `faultCount` times. */
  faultAfter: number;
  faultEvery: number;
  faultCount?: number;
  /** How long a `pause` or a `stall` lasts. */
  holdMs: number;
  /** The status of an `http-error`. */
  status: number;
}

export const DEFAULT_TOKENS = 100;
export const MAX_TOKENS = 1_000_000;

export const MOCK_DEFAULTS: MockSettings = {
  host: "127.0.0.1",
  port: 0,
  models: ["mock"],
  ttftMs: 50,
  gapMs: 10,
  tokensPerChunk: 1,
  tokenText: " the",
  dimensions: 384,
  metrics: true,
  usage: "last",
  framing: [],
  faultAfter: 0,
  faultEvery: 1,
  holdMs: 3000,
  status: 503,
};

/** `ordinal` counts generation requests from 0. */
export function pickFault(settings: MockSettings, ordinal: number): Fault | undefined {
  const { fault, faultAfter, faultEvery, faultCount = Number.POSITIVE_INFINITY } = settings;
  const strike = (ordinal - faultAfter + 1) / faultEvery;
  return Number.isInteger(strike) && strike >= 1 && strike <= faultCount ? fault : undefined;
}
