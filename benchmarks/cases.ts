import { seededRandom } from "../src/random.ts";

export interface IdsRequest {
  promptIds: number[];
  outputTokens: number;
}

/** In milliseconds, on any one clock. */
export interface Timing {
  sentMs: number;
  tokenTimesMs: number[];
}

export type Phase = "prefill" | "decode";

/** Prompt tokens a second for `prefill`, and output tokens a second for `decode`. */
export type Speeds = Record<Phase, number>;

/** A fixed piece of work, and the name of each metric that is taken from it. */
export interface Case {
  batch: number;
  input: number;
  output: number;
  metrics: Partial<Record<Phase, string>>;
}

export const PREFILL: Case = { batch: 1, input: 512, output: 1, metrics: { prefill: "Prefill, 512 tokens" } };
export const SINGLE: Case = { batch: 1, input: 1, output: 64, metrics: { decode: "Decode, batch 1" } };
export const BATCH: Case = { batch: 32, input: 128, output: 128, metrics: { decode: "Decode, batch 32" } };
export const CASES = [PREFILL, SINGLE, BATCH];

export const listPhases = (work: Case) => Object.keys(work.metrics) as Phase[];

const random = seededRandom(0);

/** Fresh ids each time, so that nothing comes from a prefix cache. */
export function randomRequest(input: number, outputTokens: number): IdsRequest {
  return { promptIds: Array.from({ length: input }, () => 100 + Math.floor(random() * 10_000)), outputTokens };
}

export const makeRequests = ({ batch, input, output }: Case) =>
  Array.from({ length: batch }, () => randomRequest(input, output));

export function computeSpeeds({ batch, input }: Case, timings: Timing[]): Speeds {
  const sent = Math.min(...timings.map(({ sentMs }) => sentMs));
  // Decoding alone: from when every prompt is in until the first request ends.
  const from = Math.max(...timings.map(({ tokenTimesMs }) => tokenTimesMs[0] as number));
  const until = Math.min(...timings.map(({ tokenTimesMs }) => tokenTimesMs.at(-1) as number));
  const tokens = timings.flatMap(({ tokenTimesMs }) => tokenTimesMs).filter((time) => time > from && time <= until);
  return { prefill: (1000 * batch * input) / (from - sent), decode: (1000 * tokens.length) / (until - from) };
}

export function totalSeconds(timings: Timing[]): number {
  const ended = Math.max(...timings.map(({ tokenTimesMs }) => tokenTimesMs.at(-1) as number));
  return (ended - Math.min(...timings.map(({ sentMs }) => sentMs))) / 1000;
}

export function note(text: string): void {
  console.error(text);
}
