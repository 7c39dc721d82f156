export const LIMITS = {
  bodyBytes: 32 * 2 ** 20,
  choices: 128,
  /** Prompts times choices, in one request. */
  sequences: 1024,
  stopStrings: 64,
  stopStringLength: 1024,
  stopTokenIds: 256,
  /** Connections that the system holds until they are accepted. */
  backlog: 4096,
  /** How long a client may take to send a request, or go without reading its reply. */
  clientPatienceMs: 300_000,
};

export const DEFAULT_MAX_QUEUE = 10_000;
