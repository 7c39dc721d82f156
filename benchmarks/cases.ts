export interface IdsRequest {
  promptIds: Int32Array;
  outputTokens: number;
}

/** A fixed piece of work. Its figure is prompt tokens a second for `prefill`, and output tokens a second for `decode`. */
export interface Case {
  name: string;
  phase: "prefill" | "decode";
  batch: number;
  input: number;
  output: number;
}

export const CASES: readonly Case[] = [
  { name: "Prefill, 512 tokens", phase: "prefill", batch: 1, input: 512, output: 1 },
  { name: "Decode, batch 1", phase: "decode", batch: 1, input: 1, output: 128 },
  { name: "Decode, batch 32, 128 in and 128 out", phase: "decode", batch: 32, input: 128, output: 128 },
];

export interface Setup {
  model: string;
  threads: number;
  dataset: string;
  /** What `llmbench throughput` samples from the dataset. */
  requests: IdsRequest[];
}

export function note(text: string): void {
  console.error(text);
}
