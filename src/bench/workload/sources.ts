import { deriveSeed, uniformAt } from "../../random.ts";
import type { ImageSource } from "../datasets/conversation.ts";
import type { Lengths, SyntheticDataset } from "../datasets/synthetic.ts";
import { batchInputs } from "./inputs.ts";
import { type SharedList, valueAt } from "./shared-list.ts";
import { generatePrompt, type PromptConfig } from "./synthetic-prompt.ts";
import { addTag, type Tags } from "./tags.ts";
import { type TraceSource, traceTurn } from "./trace-source.ts";
import { type TurnSpec, toRunIndex } from "./types.ts";

/** Conversations from a file. */
export interface ListSource {
  kind: "list";
  turns: SharedList<TurnSpec>;
  /** Where each conversation starts in `turns`, and then where the last one ends. */
  starts: number[];
  /** From the start of one pass through a timed file to that of the next. */
  lapMs?: number;
  tags?: Tags;
  /** The user asked for the same prompts again, so their hits in the cache belong to the workload. */
  repeatsOnPurpose: boolean;
}

export interface SyntheticSource {
  kind: "synthetic";
  synthetic: SyntheticDataset & { output: Lengths };
  turns: number;
  /** Set where requests are embeddings or rerank. */
  inputsPerRequest?: number;
  promptConfig: PromptConfig;
  /** Picks the lengths. */
  seed: number;
  /** Picks the tokens. */
  key: number;
}

export type Source = ListSource | SyntheticSource | TraceSource;

function listTurn(source: ListSource, index: number, turn: number): TurnSpec | undefined {
  const { turns, starts, lapMs = 0, tags, repeatsOnPurpose } = source;
  const size = starts.length - 1;
  const [lap, at] = [Math.floor(toRunIndex(index) / size), toRunIndex(index) % size];
  const place = (starts[at] as number) + turn;
  if (place >= (starts[at + 1] as number)) return undefined;
  const turnSpec = valueAt(turns, place);
  if (index < 0) {
    const { arrivalMs: _, ...warmUp } = { ...turnSpec, cacheableTokens: 0 };
    return tags ? addTag(warmUp, tags, index) : warmUp;
  }
  if (turnSpec.arrivalMs !== undefined) turnSpec.arrivalMs += lap * lapMs;
  if (tags && !tags.warmUpOnly) return addTag(turnSpec, tags, lap, turn === 0 || turnSpec.standsAlone === true);
  if (lap > 0 && repeatsOnPurpose && turnSpec.cacheableTokens !== undefined)
    turnSpec.cacheableTokens = turnSpec.inputTokens;
  return turnSpec;
}

function lengthAt({ min, max, normal }: Lengths, key: number, index: number): number {
  if (!normal) return min + Math.floor(uniformAt(key, index) * (max - min + 1));
  const radius = Math.sqrt(-2 * Math.log(1 - uniformAt(key, 2 * index)));
  const draw = normal.mean + normal.deviation * radius * Math.cos(2 * Math.PI * uniformAt(key, 2 * index + 1));
  return Math.min(max, Math.max(min, Math.round(draw)));
}

export function drawLengths({ synthetic, seed }: SyntheticSource, index: number, turn: number) {
  return {
    inputTokens: lengthAt(synthetic.input, deriveSeed(seed, 1 + 3 * turn), index),
    outputTokens: lengthAt(synthetic.output, deriveSeed(seed, 2 + 3 * turn), index),
  };
}

/**
 * Each round of `prefixes` requests has every prefix once. The rounds start at random places, because a fixed cycle
 * would let a round-robin load balancer send each prefix to one replica.
 */
function choosePrefix({ synthetic: { prefixes }, seed }: SyntheticSource, index: number): number {
  if (index < 0) return index;
  return (index + Math.floor(uniformAt(deriveSeed(seed, 0), Math.floor(index / prefixes)) * prefixes)) % prefixes;
}

function syntheticText(source: SyntheticSource, index: number, turn: number): TurnSpec {
  const { synthetic, promptConfig, key } = source;
  const { inputTokens, outputTokens } = drawLengths(source, toRunIndex(index), turn);
  const prefix = {
    key: deriveSeed(key, 0),
    number: choosePrefix(source, index),
    length: turn === 0 ? synthetic.prefix : 0,
  };
  const own = { key: turn === 0 ? key : deriveSeed(key, 3 * turn), number: index, length: inputTokens };
  return {
    content: generatePrompt(promptConfig, [prefix], own, turn === 0),
    inputTokens: prefix.length + inputTokens,
    outputTokens,
    ...(turn === 0 && { cacheableTokens: index >= synthetic.prefixes ? prefix.length : 0 }),
  };
}

function syntheticTurn(source: SyntheticSource, index: number, turn: number): TurnSpec | undefined {
  const { synthetic, turns, inputsPerRequest, key } = source;
  if (turn >= turns) return undefined;
  if (inputsPerRequest !== undefined) {
    const textAt = (_: unknown, at: number) => syntheticText(source, index * inputsPerRequest + at, 0);
    return batchInputs(Array.from({ length: inputsPerRequest }, textAt));
  }
  const turnSpec = syntheticText(source, index, turn);
  if (!synthetic.images) return turnSpec;
  const { count, width, height } = synthetic.images;
  const images = Array.from({ length: count }, (_, at) => {
    const seed = deriveSeed(key, 1 + 3 * turn) * 2 ** 20 + index * count + at;
    return { type: "image_url", image_url: { url: { kind: "synthetic", width, height, seed } satisfies ImageSource } };
  });
  // The text goes first, so that a shared prefix stays one.
  return { ...turnSpec, content: [{ role: "user", content: [{ type: "text", text: turnSpec.content }, ...images] }] };
}

/** Undefined after the conversation's last turn. A negative index is a warm-up's. */
export function turnSpecAt(source: Source, index: number, turn: number): TurnSpec | undefined {
  if (source.kind === "list") return listTurn(source, index, turn);
  return source.kind === "synthetic" ? syntheticTurn(source, index, turn) : traceTurn(source, index, turn);
}
