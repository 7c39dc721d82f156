import type { Message } from "../datasets/conversation.ts";
import type { ClientLag, RecordOutcome, RequestFacts, ServerFacts, TokenCounts } from "../record.ts";
import type { BenchRequest } from "../workload/types.ts";
import type { OutputEvidence } from "./reconcile.ts";
import type { UncheckedOutput } from "./schema-check.ts";

/** What a server sent for a greedy request. */
export interface Generated {
  /** The answer's text, as it arrived. */
  chunks: string[];
  /** Given if the server parsed any out, or hid any. */
  reasoning?: string | undefined;
  tokenIds?: number[] | undefined;
  /** The in-process engine is asked for no text. */
  idsOnly?: boolean;
  promptIds?: number[] | undefined;
}

/** A greedy request that completed, with all that scoring needs. */
export interface GreedyAnswer extends Generated {
  request: BenchRequest;
  inFlight: number;
  /** These three are the server's own counts. */
  promptTokens: number | undefined;
  cachedTokens: number | undefined;
  outputTokens: number | undefined;
  /** The server says that the model ended it. */
  hasStopped: boolean;
}

/** A request that `--verify` drew. Those with the lowest draws are a uniform sample of the run, however long it was. */
export type Sampled = { draw: number } & ({ leftOut: string } | { answer: GreedyAnswer });

/** What became of one request. Times are on the clock of `performance.now()`. */
export type Reply = {
  /** When the body was ready, images included. Any wait for a connection came after. */
  builtMs?: number;
  sentMs: number;
  chunksMs: number[];
  endMs: number;
  readLag?: Omit<ClientLag, "sendMs">;
  /** The answer without its reasoning, where the target was told to keep it. */
  text?: string;
  /** Included with `text` where the answer has tool calls: the assistant's message, as OpenAI's chat spells it. */
  message?: Message;
  /** Tool calls and JSON answers, for `checkOutput` to judge on a thread that times nothing. */
  unchecked?: UncheckedOutput;
  /** Included with `text` where a tokenizer could improve or check the output count. */
  evidence?: OutputEvidence;
  /** The answer, where prompts are ids. */
  tokenIds?: number[];
  generated?: Generated | undefined;
  sampled?: Sampled;
} & Pick<RequestFacts, "greedy" | "model" | "inputs" | "images" | "mayStop"> &
  ServerFacts &
  TokenCounts &
  RecordOutcome;

/** Where requests go: a server, or the engine in this process. */
export interface Target {
  /**
   * Does the untimed work, such as connecting, and returns a function that starts the clock and sends the request.
   * Neither step rejects: a failure is a reply. After `signal` aborts, a request that was sent resolves promptly as
   * `interrupted`, and one that was not may be dropped.
   */
  prepare(request: BenchRequest, signal: AbortSignal): Promise<() => Promise<Reply>>;
}
