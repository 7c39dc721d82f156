export const LIMITS = {
  bodyBytes: 32 * 2 ** 20,
  /** The characters `{`, `[` and `:` in a JSON body. Parsing millions of objects would pause every stream for seconds. */
  bodyStructure: 500_000,
  /** Arrays and objects within each other. Logging thousands, or passing them to a thread, would overflow the stack. */
  bodyDepth: 64,
  /** Prompts times choices, in one request. */
  sequences: 1024,
  /** In a chat. Each part of a message's content counts as one. */
  messages: 10_000,
  /** Characters of JSON. */
  templateVariables: 16_384,
  stopStrings: 64,
  stopStringLength: 1024,
  stopTokenIds: 256,
  /** Bad words, and biased ones. */
  words: 1024,
  wordLength: 1024,
  /** Characters of those words, or entries of a logit bias, counted once for each prompt, which keeps its own copy. */
  copiedToPrompts: 2 ** 22,
  /** In one request's embedding tables, counted once for each prompt that they serve. */
  embeddingValues: 2 ** 23,
  /** Log-probabilities in one reply, those of the likeliest tokens included. */
  logprobs: 1_000_000,
  /** Characters in a request that only tokenizes. */
  tokenizedText: 1_000_000,
  /** Tokens that such a request turns into text. */
  detokenizedTokens: 200_000,
  /** Connections that the system holds until they are accepted. */
  backlog: 4096,
  /** How long a client may take to send a request, or go without reading its reply. */
  clientTimeoutMs: 300_000,
};

export const DEFAULT_MAX_QUEUE = 10_000;
