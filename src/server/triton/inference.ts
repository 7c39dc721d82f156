import { setImmediate as nextTurn } from "node:timers/promises";
import type { Update } from "../../engine/types.ts";
import { describeValue } from "../../errors.ts";
import type { Element, Tensor } from "../../protocols/triton/tensors.ts";
import { ApiError, invalidParam } from "../api-error.ts";
import type { Caller, GenerationRequest } from "../request.ts";
import { checkWordTotal } from "../request-limits.ts";
import type { Service } from "../service.ts";
import { TimeSlice } from "../time-slice.ts";
import type { Row } from "./inputs.ts";
import { type InputName, OUTPUTS, type OutputName } from "./model.ts";
import { createWordTokenizer, toPrompt } from "./prompt.ts";

interface Response {
  outputs: Tensor[];
  /** True for the request's last response. */
  final: boolean;
}

/** If a request names no outputs, each of these outputs is sent when its input is true. */
const REQUESTED_BY: Partial<Record<OutputName, InputName>> = {
  cum_log_probs: "return_log_probs",
  output_log_probs: "return_log_probs",
  num_input_tokens: "return_num_input_tokens",
  num_output_tokens: "return_num_output_tokens",
  finish_reason: "return_finish_reason",
};

const isOutput = (name: string): name is OutputName => Object.hasOwn(OUTPUTS, name);

/** One Triton request, from its input rows to its output tensors. HTTP and gRPC share it. */
export class Inference {
  readonly #service: Service;
  readonly #caller: Caller;
  readonly #rows: Row[];
  readonly #choices: number;
  /** All returned beams of a prompt share one response. Sampled choices have a response each. */
  readonly #choicesPerResponse: number;
  readonly #streams: boolean;
  readonly #outputs: OutputName[];
  readonly #promptTokens: number[] = [];
  readonly #cumulative: number[] = [];

  constructor(service: Service, caller: Caller, rows: Row[], wanted: string[] = []) {
    this.#service = service;
    this.#caller = caller;
    this.#rows = rows;
    const beams = this.#shared("beam_width") ?? 1;
    this.#choices = this.#shared("num_return_sequences") ?? beams;
    this.#choicesPerResponse = beams > 1 ? this.#choices : 1;
    this.#streams = this.#shared("stream") ?? false;
    const unknown = wanted.find((name) => !isOutput(name));
    if (unknown !== undefined) {
      const names = Object.keys(OUTPUTS).join(", ");
      throw new ApiError("invalid", `There is no output ${describeValue(unknown)}. The outputs are ${names}.`);
    }
    this.#outputs = wanted.length > 0 ? [...new Set(wanted.filter(isOutput))] : this.#defaultOutputs();
  }

  /** With `stream`, yields a response per update. Otherwise, and always for beams, yields only finished choices. */
  async *responses(): AsyncGenerator<Response[]> {
    const choicesPerResponse = this.#choicesPerResponse;
    let open = (this.#rows.length * this.#choices) / choicesPerResponse;
    const ended = new Map<number, Update[]>();
    const readyAfter = (update: Update): Update[][] => {
      const { index, result } = update;
      if (this.#streams && choicesPerResponse === 1) return [[update]];
      if (!result) return [];
      const key = Math.floor(index / choicesPerResponse);
      const choices = [...(ended.get(key) ?? []), { ...result, result }];
      if (choices.length < choicesPerResponse) ended.set(key, choices);
      return choices.length < choicesPerResponse ? [] : [choices.sort((a, b) => a.index - b.index)];
    };
    for await (const updates of this.#service.stream(this.#caller, await this.#request())) {
      yield updates
        .flatMap(readyAfter)
        .map((choices) => ({ outputs: this.#tensors(choices), final: !!choices[0]?.result && --open === 0 }));
    }
  }

  /** Gives all finished choices in one response, for the calls that do not stream. */
  async complete(): Promise<Tensor[]> {
    const results = await this.#service.complete(this.#caller, await this.#request());
    return this.#tensors(results.map((result) => ({ ...result, result })));
  }

  #shared<Name extends InputName>(name: Name): Row[Name] | undefined {
    const value = this.#rows[0]?.[name];
    if (this.#rows.every((row) => Object.is(row[name], value))) return value;
    throw invalidParam(name, "must be the same for every prompt of a batch");
  }

  #defaultOutputs(): OutputName[] {
    const needed = {
      text_output: true,
      batch_index: this.#rows.length > 1,
      sequence_index: this.#choices > this.#choicesPerResponse,
    };
    return (Object.keys(OUTPUTS) as OutputName[]).filter((name) => {
      const flag = REQUESTED_BY[name];
      return flag ? this.#rows.some((row) => row[flag]) : needed[name as keyof typeof needed];
    });
  }

  async #request(): Promise<GenerationRequest> {
    for (const name of ["bad_words", "embedding_bias_words"] as const) {
      const lists = this.#rows.map((row) => row[name]);
      checkWordTotal(name, lists);
    }
    const prompts = [];
    const tokenizeWord = createWordTokenizer(this.#service, this.#caller.signal);
    const slice = new TimeSlice();
    for (const row of this.#rows) {
      // Decoding a large table has just taken a long turn.
      if (row.prompt_embedding_table) await nextTurn();
      prompts.push(await toPrompt(row, this.#service, tokenizeWord));
      await slice.yieldIfSpent();
    }
    const nameUsed = (name: InputName, otherwise: InputName) =>
      this.#rows[0]?.[name] === undefined ? otherwise : name;
    return {
      prompts,
      settings: { logprobs: this.#outputs.some((name) => name.endsWith("log_probs")) ? 0 : undefined },
      choices: this.#choices,
      onPrompt: ({ prompt }) => void this.#promptTokens.push(prompt.length),
      fieldNames: {
        text: "text_input",
        stop: "stop_words",
        logprobs: "return_log_probs",
        n: nameUsed("num_return_sequences", "beam_width"),
        logitBias: "embedding_bias_weights",
        minTokens: nameUsed("min_tokens", "min_length"),
        seed: nameUsed("seed", "random_seed"),
      },
    };
  }

  /** The shapes follow TensorRT-LLM's ensemble, in which text has no batch dimension. */
  #tensors(updates: Update[]): Tensor[] {
    const longest = Math.max(...updates.map(({ logprobs }) => logprobs?.length ?? 0));
    return this.#outputs.map((name) => {
      const [datatype] = OUTPUTS[name];
      const beams = [updates.length / this.#choicesPerResponse, this.#choicesPerResponse];
      const shapes = { cum_log_probs: beams, output_log_probs: [...beams, longest] };
      const shape = shapes[name as keyof typeof shapes] ?? [updates.length, ...(datatype === "BYTES" ? [] : [1])];
      return { name, datatype, shape, data: updates.flatMap((update) => this.#elements(name, update, longest)) };
    });
  }

  #elements(
    name: OutputName,
    { index, text, tokenIds, logprobs = [], result }: Update,
    longest: number,
  ): Element | Element[] {
    const prompt = Math.floor(index / this.#choices);
    switch (name) {
      case "text_output": {
        const row = this.#rows[prompt] as Row;
        return this.#streams || row.exclude_input_in_output ? text : row.text_input + text;
      }
      case "cum_log_probs":
        this.#cumulative[index] = logprobs.reduce((sum, { logprob }) => sum + logprob, this.#cumulative[index] ?? 0);
        return this.#cumulative[index];
      case "output_log_probs":
        return Array.from({ length: longest }, (_, position) => logprobs[position]?.logprob ?? 0);
      case "batch_index":
        return prompt;
      case "sequence_index":
        return index % this.#choices;
      case "num_input_tokens":
        return this.#promptTokens[prompt] as number;
      case "num_output_tokens":
        return tokenIds.length;
      case "finish_reason":
        // As Triton's vLLM backend spells it.
        return result?.finishReason ?? "None";
    }
  }
}
