// How a server is asked for the likeliest token at every step.
import type { Fields } from "../../json.ts";
import { apiOf } from "../apis.ts";
import type { BenchRequest } from "../workload/types.ts";
import type { Generation, Server } from "./protocol.ts";

const SAMPLING_FIELDS = ["temperature", "top_k", "top_p", "do_sample"];
const NO_PENALTIES = {
  repetition_penalty: null,
  repeat_penalty: null,
  presence_penalty: null,
  frequency_penalty: null,
  dry_multiplier: null,
};
/** These read the fields that turn penalties off. Others may accept them and keep their own, as Ollama does. */
const READ_PENALTIES = ["vllm", "sglang", "llmbench", "llama.cpp", "lmdeploy", "trtllm"];

/** The settings of one request. A greedy one drops the sampling and the penalties that flags or its record set. */
export function generationFor({ greedy }: Pick<BenchRequest, "greedy">, generation: Generation): Generation {
  if (!greedy) return generation;
  const kept = Object.entries(generation.extraBody).filter(([name]) => !SAMPLING_FIELDS.includes(name));
  const extraBody = { ...Object.fromEntries(kept), ...NO_PENALTIES, ...greedy };
  return { ...generation, temperature: 0, topK: undefined, topP: undefined, extraBody };
}

export interface GreedyFields {
  fields: Fields;
  /** The server is known to apply no penalty of its own under these fields. */
  turnsPenaltiesOff: boolean;
}

/** What a greedy request may add, to get token ids and no default penalty. A server that refuses one set gets the next. */
export function listGreedyFields({ protocol, software = "" }: Server): GreedyFields[] {
  const api = apiOf(protocol);
  const plain = { fields: {}, turnsPenaltiesOff: false };
  if (api === undefined) return [plain];
  const repetition = software === "llama.cpp" ? { repeat_penalty: 1, dry_multiplier: 0 } : { repetition_penalty: 1 };
  if (api !== "chat" && api !== "completions") return [{ ...plain, fields: repetition }, plain];
  const fields = { ...repetition, presence_penalty: 0, frequency_penalty: 0 };
  const turnsPenaltiesOff = READ_PENALTIES.includes(software);
  return [{ fields: { ...fields, return_token_ids: true }, turnsPenaltiesOff }, { fields, turnsPenaltiesOff }, plain];
}
