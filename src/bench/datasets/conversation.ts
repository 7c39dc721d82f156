/** The output length of a turn whose record gives neither a length nor an answer. */
export const DEFAULT_OUTPUT_TOKENS = 128;

export interface Message {
  role: string;
  content: string;
}

/** What the user says, with whatever the record tells of its answer. */
export interface Turn {
  prompt: string;
  answer?: string | undefined;
  /** Lengths that the record states, in tokens. */
  promptTokens?: number | undefined;
  outputTokens?: number | undefined;
}

/** A record of any layout with text. */
export interface Conversation {
  /** What goes before the first prompt, such as a system message. */
  history: Message[];
  turns: [Turn, ...Turn[]];
}
