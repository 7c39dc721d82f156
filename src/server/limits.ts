export const LIMITS = {
  bodyBytes: 32 * 2 ** 20,
  /** The strings, arrays and objects in a JSON body. Parsing millions would stall every stream for seconds. */
  bodyObjects: 250_000,
  /** The items of all its arrays and objects. These are mostly numbers, such as token ids, which parse faster. */
  bodyValues: 2 ** 21,
  /** The fields of any one object but `logit_bias`. */
  objectFields: 1024,
  logitBiases: 2 ** 17,
  /**
   * The nesting depth of a JSON body. Logging a very deep value, or sending it to a thread, would overflow the stack.
   */
  bodyDepth: 64,
  /** Prompts times choices, in one request. */
  sequences: 1024,
  /** Messages in a chat. Each part of a message's content, and each tool call, counts as one. */
  messages: 10_000,
  /** Characters of JSON in `chat_template_kwargs`. */
  templateVariables: 262_144,
  /** Characters of JSON in `tools`. */
  tools: 2 ** 20,
  /** Characters. The salt is hashed for each prompt. */
  cacheSalt: 1024,
  /** Characters of arguments in all the tool calls of a chat's history. */
  callArguments: 2 ** 22,
  stopStrings: 64,
  stopStringLength: 1024,
  stopTokenIds: 256,
  /** Entries in a list of bad words. */
  words: 1024,
  /** Characters in a bad word or a biased word. */
  wordLength: 1024,
  /**
   * Characters of such words, or logit bias entries, summed over a request's prompts. Each prompt keeps its own copy.
   */
  copiedToPrompts: 2 ** 22,
  /** Values in a request's embedding tables, summed over its prompts. */
  embeddingValues: 2 ** 23,
  /** Log-probabilities in one response, including the top log-probabilities. */
  logprobs: 1_000_000,
  /** Characters in a request to a tokenizer route. */
  tokenizedText: 1_000_000,
  /** Tokens that a tokenizer route converts to text. */
  detokenizedTokens: 200_000,
  /** The images that one request has the server download, together. */
  mediaBytes: 32 * 2 ** 20,
  /** For each of them. */
  mediaTimeoutMs: 10_000,
  mediaRedirects: 5,
  /** Characters in such an image's URL. */
  mediaUrl: 8192,
  /** The listen backlog: connections that the kernel holds until they are accepted. */
  backlog: 4096,
  /** How long a client may take to send its request, or may leave its response unread. */
  clientTimeoutMs: 300_000,
};

export const DEFAULT_MAX_QUEUE = 10_000;
