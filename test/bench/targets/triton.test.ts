import { expect, test } from "vitest";
import { parseRoute } from "../../../src/bench/targets/triton/http.ts";
import { requestFields } from "../../../src/bench/targets/triton/inputs.ts";
import { reach } from "./remote-support.ts";
import { event, GENERATION, REQUEST, scriptedServer } from "./scripted-server.ts";
import { configOf, ENSEMBLE } from "./triton-support.ts";

const OLD = configOf("old", {
  "max_tokens!": "UINT32",
  "bad_words!": "STRING",
  end_id: "UINT32",
  min_length: "UINT32",
});
const VLLM = configOf("vllm", { sampling_parameters: "STRING", stream: "BOOL", return_finish_reason: "BOOL" });
const LLM_API = configOf("api", {
  streaming: "BOOL",
  sampling_param_max_tokens: "INT32",
  sampling_param_stop: "STRING",
});

const fieldsFor = (config, generation) => requestFields(config, { ...GENERATION, ...generation })(REQUEST);
const PLAIN = { max_tokens: 4, stream: true };

test.each([
  [ENSEMBLE, {}, { ...PLAIN, end_id: -1 }],
  [ENSEMBLE, { ignoreEos: false, temperature: 0 }, { ...PLAIN, top_k: 1 }],
  [ENSEMBLE, { ignoreEos: false, temperature: 0.5 }, { ...PLAIN, temperature: 0.5, top_p: 1 }],
  [ENSEMBLE, { ignoreEos: false, stop: ["a"], stopTokenIds: [7] }, { ...PLAIN, stop_words: ["a"], end_id: 7 }],
  [ENSEMBLE, { extraBody: { end_id: null, priority: 2 } }, { ...PLAIN, priority: 2 }],
  [OLD, {}, { max_tokens: 4, bad_words: [""], min_length: 4 }],
  [LLM_API, { stop: ["a"] }, { streaming: true, sampling_param_max_tokens: 4, sampling_param_stop: ["a"] }],
  [
    VLLM,
    { topK: 0, stopTokenIds: [1, 2], extraBody: { min_p: 0.5, return_finish_reason: null } },
    { stream: true, sampling_parameters: '{"max_tokens":4,"ignore_eos":true,"stop_token_ids":[1,2],"min_p":0.5}' },
  ],
])("case %$: settings go to the inputs that the model has", (config, generation, fields) => {
  expect(fieldsFor(config, generation)).toEqual({ text_input: "Hi", ...fields });
});

test("a setting that the model has no input for is refused", () => {
  expect(() => fieldsFor(OLD, { topP: 0.5 })).toThrow("old has no input for --top-p");
  expect(() => fieldsFor(ENSEMBLE, { stopTokenIds: [1, 2] })).toThrow("more than one --stop-token-id");
});

/** Triton's HTTP side, where every request to generate gets `body`. */
function tritonWith(configs, body = event({ text_output: "a" })) {
  const routes = {
    "/v2": { name: "triton", extensions: [] },
    "/v2/repository/index": configs.map(({ name }) => ({ name, state: "READY" })),
    ...Object.fromEntries(configs.map((config) => [`/v2/models/${config.name}/config`, config])),
  };
  return scriptedServer((response, { url }) => {
    if (url.includes("/generate")) response.end(body);
    else response.writeHead(url in routes ? 200 : 404).end(JSON.stringify(routes[url] ?? { error: "Not Found" }));
  });
}

const PREPROCESSING = { name: "preprocessing", input: [{ name: "QUERY" }] };

test("a model's name may hold a percent sign", () => {
  expect(["a%20b", "100%"].map((name) => parseRoute(`http://host/v2/models/${name}`).name)).toEqual(["a b", "100%"]);
});

test("a bare URL finds the one model that takes text, and asks where there are two", async () => {
  const { url } = await tritonWith([PREPROCESSING, ENSEMBLE]);
  expect((await reach(url)).server).toMatchObject({
    software: "triton",
    url: `${url}/v2/models/ensemble/generate_stream`,
  });
  await expect(reach(url, { endpoint: { model: "preprocessing" } })).rejects.toThrow("no input text_input");
  await expect(reach(url, { endpoint: { model: "other" } })).rejects.toThrow(/no model other.*: ensemble/);
  await expect(reach((await tritonWith([ENSEMBLE, VLLM])).url)).rejects.toThrow(/--model:\s+ensemble\s+vllm/);
});

test("a model that is not decoupled is not streamed, and the prompt that it repeats is not output", async () => {
  const config = { ...ENSEMBLE, model_transaction_policy: undefined };
  const { url, requests } = await tritonWith([config], JSON.stringify({ text_output: "Hi there" }));
  expect(await (await reach(url)).send()).toMatchObject({ outcome: "completed", text: " there" });
  expect(requests.at(-1)).toMatchObject({ url: "/v2/models/ensemble/generate", body: { stream: false } });
});

test.each([true, false])("an ensemble is streamed if a part of it is decoupled: %s", async (decoupled) => {
  const part = { ...PREPROCESSING, name: "part", model_transaction_policy: { decoupled } };
  const step = [{ model_name: "preprocessing" }, { model_name: "part" }];
  const ensemble = { ...ENSEMBLE, model_transaction_policy: undefined, ensemble_scheduling: { step } };
  const { url } = await tritonWith([ensemble, PREPROCESSING, part]);
  expect((await reach(url)).generation.stream).toBe(decoupled);
});

const counted = (tokens, finish_reason) => event({ text_output: "ab", num_output_tokens: tokens, finish_reason });

test.each([
  [counted(2, "None") + counted(3, "length"), { outcome: "completed", outputTokens: 5, finishReason: "length" }],
  [event({ text_output: "a" }) + event({ error: "No memory" }), { error: { cause: "server", message: "No memory" } }],
  [counted(1, "None") + counted(1, "abort"), { error: { cause: "server" } }],
  [counted(1, "None"), { error: { cause: "lost-final" } }],
  [event({ text_output: 5 }), { error: { cause: "malformed" } }],
  ["", { error: { cause: "empty" } }],
])("the body %j, under status 200, gives %j", async (body, reply) => {
  const { url } = await tritonWith([VLLM], body);
  expect(await (await reach(url)).send()).toMatchObject(reply);
});
