import { InputError } from "../../errors.ts";
import type { FailureCause, RequestFacts, ServerFacts } from "../record.ts";
import { withoutControls } from "../words.ts";
import type { BenchRequest } from "../workload/types.ts";

/** The user's connection settings. Like `Server` it is plain data, because worker threads get copies. */
export interface Endpoint {
  /** As given: a base, or a full route. */
  url: string;
  model?: string;
  /** Names are in lower case, and the API key is among them. Over gRPC they are the call's metadata. */
  headers: Record<string, string>;
  /** Accept any TLS certificate. */
  insecure: boolean;
  keepAlive: boolean;
}

/** `grpcs:` is over TLS. */
export const GRPC_SCHEMES = ["grpc:", "grpcs:"];

export const isGrpc = (url: string) => GRPC_SCHEMES.includes(new URL(url).protocol);

/** What every request asks for. A setting that is absent is left to the server. */
export interface Generation {
  stream: boolean;
  /** On by default, so a protocol that cannot ask for it goes without. */
  ignoreEos: boolean;
  temperature?: number;
  topK?: number;
  topP?: number;
  stop: string[];
  stopTokenIds: number[];
  /** More fields for the request. They win over ours, and null removes one. */
  extraBody: Record<string, unknown>;
}

/** What discovery found. */
export interface Server<Details = unknown> {
  /** The `name` of its protocol. */
  protocol: string;
  /** The program, where it can be told: `vllm`, `llama.cpp`, `triton`, `mii` and so on. */
  software?: string;
  version?: string;
  /** Empty where the server lists none and the user named none. */
  model: string;
  /** The models that the server lists. */
  models?: string[];
  /** Where requests go. */
  url: string;
  /** Where Prometheus metrics may be. */
  metricsUrl?: string;
  /** The limit on prompt plus output, where the server says. */
  contextTokens?: number;
  /** False where the dataset chose the protocol, so that each record goes to its own route. */
  isNamed?: boolean;
  /** This route or model answers only in one piece, so the run is not streamed, whatever was asked. */
  unstreamed?: boolean;
  /** Whatever else the protocol's `open` needs. */
  details: Details;
}

export interface Probed {
  status: number;
  text: string;
  /** Undefined unless the body is JSON. */
  json: unknown;
  /** The Date header. */
  date?: string | undefined;
}

/** A GET, or a POST of `body` as JSON, with the user's headers. It throws where the server can't be reached. */
export type Probe = (url: string | URL, body?: object) => Promise<Probed>;

/** `output` includes `reasoning`. */
export type Usage<Count> = Partial<Record<"input" | "output" | "cached" | "reasoning", Count>>;

/** A piece of a tool call. */
export interface CallDelta {
  /** Tells the calls of one response apart. */
  index: unknown;
  id?: string;
  name?: string;
  arguments?: string;
  /** It repeats the finished call, so it counts only if the pieces did not come. */
  isWhole?: boolean;
}

/** All that one event generated. */
export interface Delta {
  reasoning?: string;
  answer?: string;
  calls?: CallDelta[];
}

export interface TextDelta {
  text: string;
  isReasoning: boolean;
}

/** What a request's body says of a good reply. */
export interface Expected {
  tools?: { name: unknown; schema: unknown }[];
  /** The tool choice forces a call. */
  needsCall?: boolean;
  /** The answer is JSON of this schema. True allows any. */
  answerSchema?: unknown;
  /** How many embeddings or scores. */
  results?: number;
}

export interface Sent {
  facts: Pick<RequestFacts, "model" | "inputs" | "images" | "mayStop"> & Pick<ServerFacts, "changed">;
  expected: Expected;
}

/**
 * Receives the events of one response. Unless the transport calls `stamp`, each event is timestamped as it is reported.
 */
export interface ResponseListener {
  /** The client will hang up at a chunk, so a transport must not put off parsing. */
  readonly isUrgent: boolean;
  /** Describes the request, before it is sent. */
  sending(sent: Sent): void;
  /** The server's id for the request. The first that is a string is kept. */
  identify(id: unknown): void;
  /** One delta. An empty one may still be a token, but one that comes with the finish is left to `finish`. */
  text(text: string, isReasoning?: boolean): void;
  /** One delta that may hold several kinds of output. If it holds none, it is not a token. */
  delta(delta: Delta): void;
  /** The ids of an event's tokens, and of the prompt's, as `return_token_ids` asks. */
  tokenIds(generated: unknown, prompt: unknown): void;
  /** The reasoning that comes may be only a summary of what the usage counts. */
  summarized(): void;
  /** The reply held so many embeddings or scores. */
  results(count: number): void;
  /** A delta has a role. Unless that is all it has, `text` follows. */
  role(isAlone: boolean): void;
  /** A delta whose only content is in a field that the codec does not know. */
  unknown(field: string): void;
  /** The server's running totals, given before the same event's text. Each replaces the last, unless it is 0. */
  usage(counts: Usage<unknown>): void;
  /** Generation ended well. More may follow, such as the counts. */
  finish(reason?: string): void;
  /** Nothing more will come. After `finish` that is a success. `broken` says how the connection failed, if it did. */
  end(broken?: string): void;
  /** Ends the request too. Whatever is said after the end is ignored. */
  fail(cause: FailureCause, message: string, retryAfterMs?: number): void;
  /**
   * For a transport that takes its own timestamps: the next events came in bytes that were read at `atMs`, `lagMs`
   * after they arrived.
   */
  stamp(atMs: number, lagMs: number): void;
  /** The request had to wait this long for its connection, after the clock had started. */
  connected(ms: number): void;
}

/** One request, ready to leave. */
export interface Call {
  /** Writes the request. The clock starts here, so this must do as little as possible. */
  send(): void;
  /** Called once, when the request is over for any reason, sent or not. It drops whatever is still open. */
  release(completed: boolean): void;
}

/** One thread's connections to the server. The caller handles timeouts, Ctrl-C and token counts. */
export interface Transport {
  /** Connects and serialises, before the clock starts. A rejection fails the request as `connect`. */
  prepare(request: BenchRequest, listener: ResponseListener): Promise<Call>;
  /** Parses everything that has been read so far, in a transport that defers parsing. */
  catchUp?(): void;
  close(): Promise<void>;
}

/** Takes each piece of a body as it arrives, and returns what must be kept for parsing. */
export type BodyFilter = (text: string, isLast: boolean) => string;

/** How a protocol over HTTP reads a response. */
export interface HttpCodec {
  /** Reads one server-sent event, or a whole JSON body. A throw fails the request as `malformed`. */
  read(json: unknown, listener: ResponseListener): void;
  /** Returns the text of an event that holds nothing else. Later events of the same form then skip JSON parsing. */
  onlyText?(json: unknown): TextDelta | undefined;
  /** For a body that is one large JSON value. */
  createFilter?(): BodyFilter;
  /** The protocol has no finish mark, so a body that ends in good order is the finish. */
  finishesWithBody?: boolean;
}

export interface Protocol<Details = unknown> {
  /** As `--protocol` spells it. */
  name: string;
  /** Such as `http:`. */
  schemes: string[];
  /**
   * Undefined where the server does not speak this protocol. With `certain`, the user has said that it does.
   * It throws InputError where the user must choose, as among models, or asked for what the protocol cannot do.
   */
  discover(endpoint: Endpoint, context: Discovery): Promise<Server<Details> | undefined>;
  /** Runs in each thread that sends. */
  open(server: Server<Details>, endpoint: Endpoint, generation: Generation): Transport | Promise<Transport>;
}

export interface Discovery {
  probe: Probe;
  certain: boolean;
  generation: Generation;
  /** The models that the dataset's records name. */
  datasetModels?: string[] | undefined;
  /** The records name several APIs, so a flag that one of them lacks may still be of use. */
  isMixed?: boolean;
}

/** The model that the user named, or the server's only one. */
export function chooseModel(served: readonly string[], asked: string | undefined): string {
  const [only, ...others] = served;
  if (asked !== undefined) return asked;
  if (only === undefined) throw new InputError("The server lists no model. Name one with --model.");
  if (others.length === 0) return only;
  throw new InputError(
    `The server has several models. Choose one with --model:\n  ${served.map(withoutControls).join("\n  ")}`,
  );
}
