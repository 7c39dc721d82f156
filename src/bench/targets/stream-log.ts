/** What arrived for one request: each delta's time and size, and enough about the text to judge a token count. */
export interface StreamLog {
  timesMs: number[];
  /** The UTF-8 bytes of each delta's text. 0 is an empty delta, which may or may not be a token. */
  sizes: number[];
  /** The server's running output count at each delta up to the first text, or 0 where it gave none. */
  runningCounts: number[];
  textChunks: number;
  bytes: number;
  /** Bytes beyond the first of each character. A byte-level tokenizer may spend a token on each. */
  continuationBytes: number;
  /** Spaces that start a word. */
  wordStarts: number;
  /** Those that are not at the start of their chunk. Each shows that a chunk holds more than one token. */
  innerWordStarts: number;
  /** The inner word starts of the first text chunk. */
  firstInnerWordStarts: number;
  /** Some of the text came as reasoning, so the reasoning tokens were not hidden. */
  hasReasoning: boolean;
  /** The reasoning that came may be a summary of more tokens. */
  isSummarized: boolean;
  toolCalls: number;
  /** The bytes that were tool calls. */
  callBytes: number;
}

const SPACE = 32;

export function createStreamLog(): StreamLog {
  return {
    timesMs: [],
    sizes: [],
    runningCounts: [],
    textChunks: 0,
    bytes: 0,
    continuationBytes: 0,
    wordStarts: 0,
    innerWordStarts: 0,
    firstInnerWordStarts: 0,
    hasReasoning: false,
    isSummarized: false,
    toolCalls: 0,
    callBytes: 0,
  };
}

export function logDelta(log: StreamLog, text: string, atMs: number, runningCount: number): void {
  const size = Buffer.byteLength(text);
  log.timesMs.push(atMs);
  log.sizes.push(size);
  if (log.textChunks === 0) log.runningCounts.push(runningCount);
  if (size === 0) return;
  log.bytes += size;
  log.continuationBytes += size - text.length;
  for (let at = text.indexOf(" "); at >= 0; at = text.indexOf(" ", at + 1)) {
    if (!(text.charCodeAt(at + 1) > SPACE)) continue;
    log.wordStarts++;
    if (at > 0) log.innerWordStarts++;
  }
  if (++log.textChunks === 1) log.firstInnerWordStarts = log.innerWordStarts;
}
