import { Writable } from "node:stream";
import { Client, credentials, status } from "@grpc/grpc-js";
import fc from "fast-check";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { MII_SERVICE } from "../../src/protocols/mii/service.ts";
import { TRITON_SERVICE } from "../../src/protocols/triton/service.ts";
import { jsonLines } from "../../src/server/log.ts";
import { INPUTS } from "../../src/server/triton/model.ts";
import { campaign, damagedBytes, damagedJson } from "../support/fuzz.ts";
import { inferRequest, miiRequest } from "./grpc-support.ts";
import { CHAT, COMPLETIONS, type TinyServer, tinyServer, user } from "./support.ts";

let server: TinyServer;
beforeAll(async () => {
  // Writing prompts to a log is one more thing that a request could break.
  const log = jsonLines(new Writable({ write: (_chunk, _encoding, done) => done() }), () => true);
  server = await tinyServer({ grpcPort: 0, log, logPrompts: true }, { sessionLen: 48 });
});
afterAll(async () => {
  await server.reaches({ running: 0, waiting: 0, heldBlocks: 0 });
  await server.close();
});

/** Matches the message of an internal fault, or of a library that was given the bad input. */
const UNCLEAR = /Cannot (read|destructure|convert)|is not (a function|iterable)|call stack|out of range|wire type/;

async function expectSuccessOrApiError(path: string, init: RequestInit): Promise<void> {
  const response = await server.post(path, undefined, init);
  const text = await response.text();
  expect([200, 400, 404], text).toContain(response.status);
  expect(text).not.toMatch(response.ok ? /\{"error"/ : UNCLEAR);
}

const OPENAI = {
  ...{ model: "tiny", max_tokens: 2, min_tokens: 1, n: 2, seed: 1, temperature: 1, top_k: 5, top_p: 0.9 },
  ...{
    stop: ["x"],
    stop_token_ids: [1],
    logit_bias: { 1: 2 },
    bad_words: ["a"],
    stream_options: { include_usage: true },
  },
};
const OPENAI_FIELDS = [
  "stream",
  "echo",
  "prompt_logprobs",
  "best_of",
  "use_beam_search",
  "cache_salt",
  "kwargs",
  "tools",
  "min_p",
];
const MESSAGES = [...user("Hi"), { role: "assistant", content: [{ type: "text", text: "Yes" }] }];
const TOOL_CHAT = {
  messages: [
    ...user("Hi"),
    { role: "assistant", tool_calls: [{ id: "a", type: "function", function: { name: "f", arguments: "{}" } }] },
    { role: "tool", tool_call_id: "a", content: ["1", { type: "text", text: "2" }] },
  ],
  tools: [{ type: "function", function: { name: "f", strict: true, parameters: { type: "object" } } }],
  tool_choice: { type: "function", function: { name: "f" } },
};
const TRITON = { text_input: "Hi", max_tokens: 2, stop_words: ["x", "é"], temperature: 0.5, stream: true };
const MII = { max_new_tokens: 2, top_p: 0.5, stop: "x", do_sample: true };

test.each<[string, object, string[]]>([
  [COMPLETIONS, { ...OPENAI, prompt: [[1, 2], "Hi"], logprobs: 1 }, OPENAI_FIELDS],
  [CHAT, { ...OPENAI, messages: MESSAGES, chat_template_kwargs: { a: 1 } }, [...OPENAI_FIELDS, "top_logprobs"]],
  ["/tokenize", TOOL_CHAT, ["reasoning_effort", "continue_final_message", "parallel_tool_calls"]],
  ["/tokenize", { messages: MESSAGES, return_token_strs: true }, ["prompt", "chat_template_kwargs"]],
  ["/detokenize", { tokens: [1, 2] }, ["model"]],
  ["/v1/encode", { input: ["Hi"], do_preprocess: true }, ["add_bos"]],
  ["/v2/models/ensemble/generate_stream", { ...TRITON, id: "1", parameters: { top_k: 2 } }, Object.keys(INPUTS)],
  ["/v2/models/ensemble/infer", { inputs: inferRequest(TRITON).inputs, outputs: [{ name: "text_output" }] }, []],
  ["/mii/tiny", { prompts: ["Hi"], ...MII }, ["max_length", "min_new_tokens", "top_k", "temperature"]],
])("%s answers or refuses a damaged body", async (path, body, fields) => {
  await server.post(path, body).then(async (sound) => expect(sound.status, await sound.text()).toBe(200));
  const bodies = fc.oneof(
    { arbitrary: damagedJson(body, fields), weight: 5 },
    damagedBytes(Buffer.from(JSON.stringify(body))),
  );
  await fc.assert(
    fc.asyncProperty(bodies, (body) => expectSuccessOrApiError(path, { body })),
    campaign(50),
  );
});

test("Triton's binary extension answers or refuses damaged JSON, raw tensors and lengths", async () => {
  const { inputs, raw_input_contents: raws } = inferRequest(TRITON);
  const json = {
    inputs: inputs.map(({ data, ...input }, at) => ({ ...input, parameters: { binary_data_size: raws[at].length } })),
    parameters: { binary_data_output: true },
  };
  const [head, raw] = [JSON.stringify(json), Buffer.concat(raws)];
  const parts = fc.oneof(
    fc.tuple(damagedJson(json), fc.constant(raw), fc.constant(0)),
    fc.tuple(fc.constant(head), damagedBytes(raw), fc.constant(0)),
    fc.tuple(fc.constant(head), fc.constant(raw), fc.integer({ min: -1000, max: 100 })),
  );
  const property = fc.asyncProperty(parts, ([head, raw, slip]) =>
    expectSuccessOrApiError("/v2/models/ensemble/infer", {
      body: Buffer.concat([Buffer.from(head), raw]),
      headers: { "inference-header-content-length": `${Buffer.byteLength(head) + slip}` },
    }),
  );
  await fc.assert(property, campaign(100));
});

test.each([
  ["ModelInfer", TRITON_SERVICE, inferRequest(TRITON, { parameters: { top_k: { int64_param: 2 } } })],
  ["GeneratorReply", MII_SERVICE, miiRequest("Hi", MII)],
])("%s answers or refuses a damaged message", async (call, service, request) => {
  const client = new Client(new URL(server.urls[1]).host, credentials.createInsecure(), {
    "grpc.enable_http_proxy": 0,
  });
  onTestFinished(() => client.close());
  const { path, requestSerialize } = service[call];
  const same = (bytes) => bytes;
  const sendRaw = (bytes) => new Promise((resolve) => client.makeUnaryRequest(path, same, same, bytes, resolve));
  expect(await sendRaw(requestSerialize(request))).toBeNull();
  // An entry of the map of settings that has a key and no value.
  const valueless = Buffer.of(call === "ModelInfer" ? 0x22 : 0x12, 3, 0x0a, 1, 0x6e);
  expect(await sendRaw(Buffer.concat([requestSerialize(request), valueless]))).toMatchObject({
    code: status.INVALID_ARGUMENT,
    details: expect.stringContaining(`not a request of ${call}`),
  });
  const property = fc.asyncProperty(damagedBytes(requestSerialize(request)), async (bytes) => {
    const failure = await sendRaw(bytes);
    if (!failure) return;
    expect([status.INVALID_ARGUMENT, status.NOT_FOUND], failure.details).toContain(failure.code);
    expect(failure.details).not.toMatch(UNCLEAR);
  });
  await fc.assert(property, campaign(150));
});
