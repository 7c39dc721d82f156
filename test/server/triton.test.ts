import { gzipSync } from "node:zlib";
import { status } from "@grpc/grpc-js";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import type { Result } from "../../src/index.ts";
import { grpcClient, inferRequest, isFinal, readOutputs, readToEnd } from "./grpc-support.ts";
import { readEvents, type TinyServer, tinyServer } from "./support.ts";

const NAME = "org/tiny";
const PROMPT = "The quick brown fox";
const BASE = { text_input: PROMPT, max_tokens: 12 };

let server: TinyServer;
let greedy: Result;
const expected = async (settings, prompt = PROMPT) =>
  (await server.pipe.generate(prompt, { maxTokens: 12, ...settings }))[0];
const post = (body, route = "generate", model = "ensemble") => server.post(`/v2/models/${model}/${route}`, body);

beforeAll(async () => {
  server = await tinyServer({ grpcPort: 0, modelName: NAME });
  greedy = await expected({ logprobs: 0 });
});
afterAll(() => server.close());

/** Each gives the outputs of one request as arrays, or throws the server's words. */
const TRANSPORTS = {
  async http(values) {
    const response = await post({ ...BASE, ...values });
    const { model_name, model_version, error, ...outputs } = await response.json();
    if (error) throw new Error(`${response.status === 400 ? "invalid" : response.status}: ${error}`);
    return Object.fromEntries(Object.entries(outputs).map(([name, value]) => [name, [value].flat()]));
  },
  grpc: (values) =>
    grpcClient(server)
      .ask("ModelInfer", inferRequest({ ...BASE, ...values }))
      .then(readOutputs, ({ code, details }) => {
        throw new Error(`${code === status.INVALID_ARGUMENT ? "invalid" : code}: ${details}`);
      }),
};

describe.each(Object.keys(TRANSPORTS))("inputs over %s", (transport) => {
  const infer = TRANSPORTS[transport];
  const inferText = async (values) => (await infer({ exclude_input_in_output: true, ...values })).text_output[0];

  test("the answer is greedy and follows its prompt, whatever neutral values come with it", async () => {
    const neutral = {
      ...{ bad_words: [""], stop_words: [""], top_k: 0, top_p: 0, temperature: 1, beam_width: 1, length_penalty: 1.5 },
      ...{ repetition_penalty: 1, presence_penalty: 0, pad_id: 2, prompt_vocab_size: 0, return_context_logits: false },
      ...{ embedding_bias_words: [""], embedding_bias_weights: [0], return_log_probs: false, min_length: 1 },
    };
    for (const values of [{}, neutral]) expect(await infer(values)).toEqual({ text_output: [PROMPT + greedy.text] });
  });

  test.each([
    [
      { top_k: 0, top_p: 1, random_seed: 5 },
      { temperature: 1, seed: 5 },
    ],
    [
      { top_k: 4, seed: 6 },
      { temperature: 1, topK: 4, seed: 6 },
    ],
    [
      { temperature: 1.5, top_p: 0.75, seed: 0 },
      { temperature: 1.5, topP: 0.75, seed: 0 },
    ],
    [
      { runtime_top_k: 4, seed: 6 },
      { temperature: 1, topK: 4, seed: 6 },
    ],
    [{ repetition_penalty: 0.125 }, { repetitionPenalty: 0.125 }],
    [
      { presence_penalty: -2, frequency_penalty: -2 },
      { presencePenalty: -2, frequencyPenalty: -2 },
    ],
  ])("%j is the engine's %j", async (values, settings) => {
    const { text } = await expected(settings);
    expect(text).not.toBe(greedy.text);
    expect(await inferText(values)).toBe(text);
  });

  test("end_id and stop_words end the answer, and min_length puts that off", async () => {
    const end = greedy.tokenIds[3];
    const ended = await expected({ stopTokenIds: [end] });
    expect(ended.outputTokens).toBeLessThan(5);
    expect(await inferText({ end_id: end })).toBe(ended.text);
    expect(await inferText({ end_id: end, min_length: 8 })).toBe(
      (await expected({ stopTokenIds: [end], minTokens: 8 })).text,
    );
    const word = /[a-z]{2}/.exec(greedy.text)[0];
    expect(await inferText({ stop_words: ["", word] })).toBe(greedy.text.split(word)[0]);
  });

  test("a bias favours a word, and bad_words bans it even so", async () => {
    const favoured = { embedding_bias_words: ["e"], embedding_bias_weights: [1000] };
    expect(await inferText(favoured)).toBe("e".repeat(12));
    const [id] = await server.engine.tokenizer.encode("e", { addSpecialTokens: false });
    expect(await inferText({ ...favoured, bad_words: ["e"] })).toBe(
      (await expected({ logitBias: { [id]: -1e9 } })).text,
    );
  });

  test("log-probabilities, counts and the finish reason come when asked for", async () => {
    const flags = { return_num_input_tokens: true, return_num_output_tokens: true, return_finish_reason: true };
    const logprobs = greedy.logprobs.map(({ logprob }) => logprob);
    expect(await infer({ return_log_probs: true, ...flags })).toMatchObject({
      output_log_probs: logprobs,
      cum_log_probs: [
        expect.closeTo(
          logprobs.reduce((sum, logprob) => sum + logprob),
          3,
        ),
      ],
      num_input_tokens: [greedy.promptTokens],
      num_output_tokens: [12],
      finish_reason: ["length"],
    });
  });

  test.each([
    [{ guided_decoding_guide: "{}" }, "guided_decoding_guide is not supported"],
    [{ sampling_parameters: "{}" }, "sampling_parameters is not supported"],
    [{ top_p_decay: 0.5 }, "top_p_decay is not supported"],
    [{ lora_task_id: 3 }, "lora_task_id is not supported"],
    [{ end_id: 1e6 }, "end_id has the token id 1000000"],
    [{ pad_id: -2 }, "pad_id has the token id -2"],
    [{ max_tokens: 0 }, "max_tokens must be"],
    [{ max_tokens: "8" }, "max_tokens must be a number"],
    [{ top_p: -0.5 }, "top_p must be"],
    [{ min_length: 13 }, "min_length (13) is above max_tokens (12)"],
    [{ num_return_sequences: 129 }, "num_return_sequences must be"],
    [{ text_input: ["a", "b"] }, "text_input has the shape"],
    [{ text_input: "" }, "The prompt is empty"],
    [{ text_input: "word ".repeat(5000) }, "The prompt has more tokens than the context length"],
    [{ stop_words: Array(65).fill("a") }, "stop_words has 65 strings"],
    [{ bad_words: Array(1025).fill("a") }, "bad_words has the shape"],
    [{ embedding_bias_words: ["a"] }, "embedding_bias_weights has 0 weights for 1"],
  ])("bad case %$ is refused by name", async (values, words) => {
    await expect(infer(values)).rejects.toThrow(`invalid: ${words}`);
  });
});

const inferBody = (text = {}) => ({
  inputs: [
    { name: "text_input", datatype: "BYTES", shape: [1, 1], data: [[PROMPT]], ...text },
    { name: "max_tokens", datatype: "INT32", shape: [1, 1], data: [12] },
  ],
});

const CLASSIFIED = { name: "text_output", parameters: { classification: 2 } };

describe("HTTP", () => {
  test("infer takes tensors as JSON or raw, and answers in the form asked for", async () => {
    const text = PROMPT + greedy.text;
    const header = { name: "text_output", datatype: "BYTES", shape: [1] };
    expect((await (await post(inferBody(), "infer")).json()).outputs).toEqual([{ ...header, data: [text] }]);

    const framed = (words) => Buffer.concat([Buffer.of(Buffer.byteLength(words), 0, 0, 0), Buffer.from(words)]);
    const raw = (words) => ({ data: undefined, parameters: { binary_data_size: framed(words).length } });
    const json = Buffer.from(JSON.stringify({ ...inferBody(raw(PROMPT)), parameters: { binary_data_output: true } }));
    const response = await server.post("/v2/models/ensemble/infer", undefined, {
      body: gzipSync(Buffer.concat([json, framed(PROMPT)])),
      headers: { "inference-header-content-length": `${json.length}`, "content-encoding": "gzip" },
    });
    const bytes = Buffer.from(await response.arrayBuffer());
    const length = Number(response.headers.get("inference-header-content-length"));
    expect(JSON.parse(bytes.toString("utf8", 0, length)).outputs).toEqual([{ ...header, ...raw(text) }]);
    expect(bytes.subarray(length)).toEqual(framed(text));
  });

  test.each([
    [{}, () => "{", 400, "not JSON"],
    [{}, () => Buffer.from('"é"', "latin1"), 400, "not UTF-8"],
    [{ "inference-header-content-length": "3" }, () => "{}", 400, "within the body's 2 bytes"],
    [{ "content-encoding": "gzip" }, () => "{}", 400, "Content-Encoding"],
    [{ "content-encoding": "gzip" }, () => gzipSync(Buffer.alloc(2 ** 25 + 1), { level: 1 }), 413, "32 MiB"],
  ])("bad body %$ is refused in Triton's shape", async (headers, body, code, words) => {
    const response = await server.post("/v2/models/ensemble/infer", undefined, { headers, body: body() });
    expect([response.status, await response.json()]).toEqual([code, { error: expect.stringContaining(words) }]);
  });

  test("health, metadata and generate answer under each of the model's names", async () => {
    for (const path of ["health/live", "health/ready"])
      expect((await fetch(`${server.url}/v2/${path}`)).status).toBe(200);
    for (const model of [NAME, encodeURIComponent(NAME), "ensemble", "tensorrt_llm_bls/versions/1"]) {
      const at = (path) => fetch(`${server.url}/v2/models/${model}${path}`);
      expect((await at("/ready")).status).toBe(200);
      expect((await (await at("")).json()).inputs[0]).toEqual({
        name: "text_input",
        datatype: "BYTES",
        shape: [-1, 1],
      });
      expect(await (await post({ ...BASE, id: "7" }, "generate", model)).json()).toMatchObject({
        id: "7",
        model_version: "1",
        text_output: PROMPT + greedy.text,
      });
    }
  });

  test("a stream has only new text, and settings may be among the parameters", async () => {
    const body = {
      text_input: PROMPT,
      bad_words: "",
      accumulate_tokens: true,
      parameters: { max_tokens: 12, stream: true },
    };
    const events = await readEvents(await post(body, "generate_stream"));
    expect(events.map((event) => event.text_output).join("")).toBe(greedy.text);
    const unstreamed = await readEvents(await post(BASE, "generate_stream"));
    expect(unstreamed).toEqual([{ model_name: "ensemble", model_version: "1", text_output: PROMPT + greedy.text }]);
  });

  test.each([
    ["other/generate", BASE, 404, "There is no model 'other'"],
    ["ensemble/versions/2/generate", BASE, 404, "version '2'"],
    ["ensemble/classify", BASE, 404, "generate, generate_stream or infer"],
    ["ensemble/generate", { ...BASE, parameters: { logprobs: 2 } }, 400, "logprobs is not supported"],
    ["ensemble/generate", { ...BASE, typical_p: 0.5 }, 400, "typical_p is not supported"],
    ["ensemble/generate", { ...BASE, parameters: { do_sample: true } }, 400, "do_sample is not supported"],
    ["ensemble/infer", BASE, 400, "inputs must be an array"],
    ["ensemble/infer", inferBody({ data: undefined }), 400, "text_input needs data or"],
    ["ensemble/infer", inferBody({ data: ["a", "b"] }), 400, "which is 1 elements, but it has 2"],
    ["ensemble/infer", inferBody({ data: [1] }), 400, "text_input must be text"],
    ["ensemble/infer", inferBody({ data: undefined, parameters: { binary_data_size: 9 } }), 400, "9 bytes, but 0"],
    ["ensemble/infer", inferBody({ parameters: { shared_memory_region: "r" } }), 400, "shared_memory_region, which"],
    ["ensemble/infer", { ...inferBody(), outputs: [CLASSIFIED] }, 400, "text_output has the parameter classification"],
    ["ensemble/generate_stream", { text_input: PROMPT }, 400, "max_tokens is missing"],
    ["ensemble/generate", { ...BASE, parameters: { max_tokens: 1 } }, 400, "max_tokens is given twice"],
    ["ensemble/generate", [], 400, "The body must be an object"],
  ])("%s with %j is %i, in Triton's shape", async (path, body, code, words) => {
    const response = await server.post(`/v2/models/${path}`, body);
    expect([response.status, await response.json()]).toEqual([code, { error: expect.stringContaining(words) }]);
  });
});

describe("gRPC", () => {
  test("requests share a stream: each has one final response, with text, and a bad one fails alone", async () => {
    const call = grpcClient(server).tritonStream();
    call.write(inferRequest({ ...BASE, stream: true, return_num_output_tokens: true }, { id: "streamed" }));
    call.write(inferRequest({ ...BASE, surprise: 1 }, { id: "bad" }));
    call.write(inferRequest(BASE, { id: "whole" }));
    const { messages, code } = await readToEnd(call.end());
    const of = (id) => messages.filter(({ infer_response }) => infer_response.id === id);
    const outputs = (id, name) => of(id).map(({ infer_response }) => readOutputs(infer_response)[name][0]);

    expect(code).toBe(status.OK);
    for (const id of ["streamed", "bad", "whole"]) expect(of(id).findIndex(isFinal)).toBe(of(id).length - 1);
    expect(outputs("streamed", "text_output").join("")).toBe(greedy.text);
    expect(outputs("streamed", "num_output_tokens").reduce((sum, count) => sum + count)).toBe(12);
    expect(outputs("whole", "text_output")).toEqual([PROMPT + greedy.text]);
    expect(of("bad")).toMatchObject([{ error_message: expect.stringContaining("no input 'surprise'") }]);
  });

  test("triton_grpc_error turns a failure into the stream's status", async () => {
    const call = grpcClient(server, { triton_grpc_error: "true" }).tritonStream();
    call.write(inferRequest(BASE, { model_name: "other" }));
    expect(await readToEnd(call)).toMatchObject({ messages: [], code: status.NOT_FOUND });
  });

  test("an output that is wanted in shared memory is refused, and not sent in the reply instead", async () => {
    const outputs = [{ name: "text_output", parameters: { shared_memory_region: { string_param: Buffer.from("r") } } }];
    await expect(grpcClient(server).ask("ModelInfer", inferRequest(BASE, { outputs }))).rejects.toThrow(
      "text_output has the parameter shared_memory_region",
    );
  });

  test("each row of a batch has its own settings, and each answer says which it is", async () => {
    const call = grpcClient(server).tritonStream();
    const rows = { text_input: [[PROMPT], ["Hello"]], max_tokens: [[12], [3]] };
    call.write(inferRequest({ ...rows, num_return_sequences: 2, exclude_input_in_output: true }));
    const { messages } = await readToEnd(call.end());
    const texts = [greedy.text, (await expected({ maxTokens: 3 }, "Hello")).text];
    expect(messages.map(isFinal)).toEqual([false, false, false, true]);
    expect(new Set(messages.map(({ infer_response }) => readOutputs(infer_response)))).toEqual(
      new Set(
        texts.flatMap((text, row) =>
          [0, 1].map((n) => ({ text_output: [text], batch_index: [row], sequence_index: [n] })),
        ),
      ),
    );
  });

  test("typed contents, parameters, 64-bit seeds and named outputs are read", async () => {
    const request = (seed) => ({
      model_name: NAME,
      inputs: [
        { name: "text_input", datatype: "BYTES", shape: [1], contents: { bytes_contents: [Buffer.from(PROMPT)] } },
        { name: "max_tokens", datatype: "UINT32", shape: [1, 1], contents: { uint_contents: [12] } },
        { name: "seed", datatype: "UINT64", shape: [1, 1], contents: { uint64_contents: [seed] } },
        { name: "prompt_embedding_table", datatype: "FP16", shape: [1, 0, 0] },
      ],
      parameters: { temperature: { double_param: 2 }, priority: { int64_param: 1 } },
      outputs: [{ name: "cum_log_probs" }],
    });
    const client = grpcClient(server);
    const draw = async (seed) => readOutputs(await client.ask("ModelInfer", request(seed)));
    const first = await draw("18446744073709551615");
    expect(Object.keys(first)).toEqual(["cum_log_probs"]);
    expect(await draw("18446744073709551615")).toEqual(first);
    expect(await draw("9446744073709551615")).not.toEqual(first);
    await expect(client.ask("ModelInfer", { ...request(1), outputs: [{ name: "context_logits" }] })).rejects.toThrow(
      "no output 'context_logits'",
    );
  });
});

test("a gRPC parameter is read as text, and refused if it is not UTF-8", async () => {
  const ask = (encoding) => {
    const parameters = { text_input: { string_param: Buffer.from("café", encoding) } };
    return grpcClient(server).ask("ModelInfer", inferRequest({ max_tokens: 1 }, { parameters }));
  };
  expect(readOutputs(await ask("utf8")).text_output[0]).toMatch(/^café/);
  await expect(ask("latin1")).rejects.toThrow(/INVALID_ARGUMENT: text_input .* not UTF-8/);
});

test.each(["bad_words", "embedding_bias_words"])("%s counts once for each prompt that it serves", async (name) => {
  const values = { text_input: Array(1024).fill(["a"]), [name]: Array(5).fill("a".repeat(1000)) };
  await expect(TRANSPORTS.grpc(values)).rejects.toThrow(`invalid: ${name} has 5120000 characters for all prompts`);
});

test("an input in camel case is refused with its own spelling", async () => {
  await expect(TRANSPORTS.http({ topK: 5 })).rejects.toThrow("calls it top_k");
  await expect(TRANSPORTS.http({ beamWidth: 2 })).rejects.toThrow("calls it beam_width");
});

test("cache_salt is refused, since it would keep no prefix private", async () => {
  await expect(TRANSPORTS.http({ cache_salt: "mine" })).rejects.toThrow("cache_salt is not supported");
});
