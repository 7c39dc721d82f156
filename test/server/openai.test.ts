import fc from "fast-check";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { tinyPrompt } from "../engine/tiny-engine.ts";
import { CHAT, COMPLETIONS, MODEL_NAME, readEvents, type TinyServer, tinyServer, user } from "./support.ts";

let server: TinyServer;
beforeAll(async () => {
  server = await tinyServer({}, { sessionLen: 256 });
});
afterAll(() => server.close());

async function answer(path: string, body: object) {
  const response = await server.post(path, body);
  const text = await response.text();
  expect(response.status, text).toBe(200);
  // lmdeploy's client parses each line of a body on its own.
  expect(text).not.toContain("\n");
  return JSON.parse(text);
}

async function readChunks(path: string, body: object) {
  const events = await readEvents(await server.post(path, { ...body, stream: true }));
  expect(events.pop()).toBe("[DONE]");
  return events;
}

const readText = (choice) => choice.text ?? (choice.message ?? choice.delta).content;
const completed = async (body: object) => (await answer(COMPLETIONS, body)).choices[0].text;
const GREEDY = { temperature: 0, max_tokens: 12, ignore_eos: true };
const inProcess = async (prompt, settings = {}) =>
  (await server.pipe.generate(prompt, { maxTokens: 12, ignoreEos: true, ...settings }))[0];

describe("chat", () => {
  test("gives the engine's answer, with usage", async () => {
    const { text, promptTokens } = await inProcess({ messages: user("Hello") });
    expect(await answer(CHAT, { ...GREEDY, model: MODEL_NAME, messages: user("Hello") })).toEqual({
      id: expect.stringMatching(/^chatcmpl-/),
      object: "chat.completion",
      created: expect.closeTo(Date.now() / 1000, -3),
      model: MODEL_NAME,
      choices: [
        {
          index: 0,
          message: { role: "assistant", content: text, refusal: null },
          logprobs: null,
          finish_reason: "length",
        },
      ],
      usage: {
        prompt_tokens: promptTokens,
        completion_tokens: 12,
        total_tokens: promptTokens + 12,
        prompt_tokens_details: { cached_tokens: 0 },
      },
    });
  });

  test("streams a chunk a token: the role on the first, the finish on the last, then usage if asked", async () => {
    const body = { ...GREEDY, max_tokens: 3, messages: user("Hi") };
    expect(await readChunks(CHAT, body)).toHaveLength(3);
    const chunks = await readChunks(CHAT, { ...body, stream_options: { include_usage: true } });
    expect(new Set(chunks.map(({ id, object }) => `${id} ${object}`))).toEqual(
      new Set([`${chunks[0].id} chat.completion.chunk`]),
    );
    expect(
      chunks.map(({ choices: [c], usage }) => [c?.delta.role, c?.finish_reason, usage?.completion_tokens]),
    ).toEqual([
      ["assistant", null, undefined],
      [undefined, null, undefined],
      [undefined, "length", undefined],
      [undefined, undefined, 3],
    ]);
    expect(chunks.slice(0, 3).map(({ usage }) => usage)).toEqual([null, null, null]);
    const always = await readChunks(CHAT, {
      ...body,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    });
    expect(always.map(({ usage }) => usage.completion_tokens)).toEqual([1, 2, 3, 3]);
    expect(always[0].usage.prompt_tokens).toBe(chunks[3].usage.prompt_tokens);
  });

  test("reads content parts, the developer role, names, and an assistant turn without content", async () => {
    const plain = [{ role: "system", content: "Be brief" }, { role: "assistant", content: "" }, ...user("One\nTwo")];
    const messages = [
      { role: "developer", content: [{ type: "text", text: "Be brief" }] },
      { role: "assistant", content: null, tool_calls: [], refusal: null },
      { role: "user", name: "ann", content: ["One", "Two"].map((text) => ({ type: "text", text })) },
    ];
    const { prompt_token_ids } = await answer(CHAT, { ...GREEDY, messages, return_token_ids: true });
    expect(prompt_token_ids).toEqual([...(await server.engine.tokenizer.encodeChat(plain))]);
  });

  test("takes a bare string as a raw prompt, and nulls and neutral values as unset", async () => {
    const nulls = Object.fromEntries(
      ["max_completion_tokens", "stream_options", "tools", "seed"].map((f) => [f, null]),
    );
    const idle = { stop: false, session_id: -1, top_k: -1, tool_choice: "auto", response_format: { type: "text" } };
    const { choices } = await answer(CHAT, { ...GREEDY, ...nulls, ...idle, kwargs: {}, messages: "Hello" });
    expect(readText(choices[0])).toBe((await inProcess("Hello")).text);
  });

  test("passes variables to the template", async () => {
    const count = async (body: object) =>
      (await answer(CHAT, { ...GREEDY, messages: user("Hi"), ...body })).usage.prompt_tokens;
    const unprompted = await count({ add_generation_prompt: false });
    expect(unprompted).toBeLessThan(await count({}));
    expect(await count({ chat_template_kwargs: { add_generation_prompt: false, messages: [] } })).toBe(unprompted);
  });

  test("reports the engine's log-probabilities, with bytes that spell the text", async () => {
    const expected = await inProcess({ messages: user("Hi") }, { logprobs: 3 });
    const { choices } = await answer(CHAT, { ...GREEDY, messages: user("Hi"), logprobs: true, top_logprobs: 3 });
    const { content, refusal } = choices[0].logprobs;
    expect(refusal).toBeNull();
    const values = (step, top) => [step, ...top].map(({ logprob }) => logprob);
    expect(content.map((step) => values(step, step.top_logprobs))).toEqual(
      expected.logprobs.map((s) => values(s, s.top)),
    );
    expect(Buffer.from(content.flatMap(({ bytes }) => bytes)).toString()).toBe(expected.text);
  });
});

describe("completions", () => {
  test("take a list of texts and token ids, with n choices each, and count each prompt once", async () => {
    const ids = tinyPrompt(1, 5);
    const [first, second] = [await inProcess("Hello"), await inProcess({ tokenIds: ids })];
    const { choices, usage, object } = await answer(COMPLETIONS, {
      ...GREEDY,
      prompt: ["Hello", ids],
      n: 2,
      best_of: 2,
    });
    expect(object).toBe("text_completion");
    expect(choices).toMatchObject([first, first, second, second].map(({ text }, index) => ({ index, text })));
    expect(usage).toMatchObject({ prompt_tokens: first.promptTokens + 5, completion_tokens: 48 });
    expect(await completed({ ...GREEDY, prompt: ids })).toBe(second.text);
  });

  test.each([
    [{}, 16],
    [{ min_tokens: 20 }, 20],
    [{ min_new_tokens: 20 }, 20],
    [{ max_tokens: 16, max_completion_tokens: 5 }, 5],
    [{ max_tokens: 5, max_completion_tokens: 16 }, 5],
    [{ max_tokens: 7, max_completion_tokens: 5 }, 5],
    [{ max_tokens: 3, kwargs: { max_tokens: 9, n: 2 } }, 6],
    [{ max_tokens: -1 }, 255],
    [{ max_tokens: 10_000 }, 255],
  ])("with %j give %i tokens", async (lengths, tokens) => {
    const { usage } = await answer(COMPLETIONS, { prompt: [1], ignore_eos: true, ...lengths });
    expect(usage.completion_tokens).toBe(tokens);
  });

  test.each([
    [{ top_k: 3 }, { topK: 3 }],
    [{ top_p: 0.3 }, { topP: 0.3 }],
    [{ top_p: 0 }, { temperature: 0 }],
    [{ min_p: 0.6 }, { minP: 0.6 }],
    [{ temperature: 0.2 }, { temperature: 0.2 }],
    [{ repetition_penalty: 0.1 }, { repetitionPenalty: 0.1 }],
    [{ presence_penalty: -2 }, { presencePenalty: -2 }],
    [{ frequency_penalty: -2 }, { frequencyPenalty: -2 }],
    [{ logit_bias: { 70: 100 } }, { logitBias: { 70: 100 } }],
    [
      { logit_bias: { 70: 100 }, stop_token_ids: [70] },
      { logitBias: { 70: 100 }, stopTokenIds: [70] },
    ],
    [
      { logit_bias: { 70: 100 }, stop_token_ids: [70], min_tokens: 4 },
      { logitBias: { 70: 100 }, stopTokenIds: [70], minTokens: 4 },
    ],
  ])("%j reaches the engine", async (fields, settings) => {
    const sampled = (more: object) => inProcess("Hello", { temperature: 1, seed: 5, maxTokens: 100, ...more });
    const body = { prompt: "Hello", max_tokens: 100, ignore_eos: true, seed: 5, return_token_ids: true, ...fields };
    const { token_ids } = (await answer(COMPLETIONS, body)).choices[0];
    expect(token_ids).toEqual((await sampled(settings)).tokenIds);
    expect(token_ids).not.toEqual((await sampled({})).tokenIds);
  });

  test("differ among n choices, and repeat for a seed, of 64 bits too", async () => {
    const texts = async (seed?: number) =>
      (await answer(COMPLETIONS, { prompt: "Hi", n: 4, seed, ignore_eos: true })).choices.map(readText);
    const seeded = await texts(2 ** 63);
    expect(new Set(seeded).size).toBe(4);
    expect(await texts(2 ** 63)).toEqual(seeded);
    expect(await texts()).not.toEqual(await texts());
  });

  test("echo text and token ids", async () => {
    const tokenIds = [...(await server.engine.tokenizer.encode("Héllo", { addSpecialTokens: false }))];
    const expected = `Héllo${(await inProcess({ tokenIds })).text}`;
    expect(await completed({ ...GREEDY, prompt: tokenIds, echo: true })).toBe(expected);
    const chunks = await readChunks(COMPLETIONS, { ...GREEDY, prompt: "Héllo", echo: true, add_special_tokens: false });
    expect(chunks.map(({ choices }) => readText(choices[0])).join("")).toBe(expected);
  });

  test("report log-probabilities with offsets, the chosen token always among the likeliest", async () => {
    const [id] = await server.engine.tokenizer.encode(" the", { addSpecialTokens: false });
    const body = { ...GREEDY, prompt: "Hi", max_tokens: 3, logprobs: 2, logit_bias: { [id]: 100 } };
    const { tokens, token_logprobs, top_logprobs, text_offset } = (await answer(COMPLETIONS, body)).choices[0].logprobs;
    expect([tokens, text_offset]).toEqual([Array(3).fill(" the"), [0, 4, 8]]);
    expect(top_logprobs.map((top) => top[" the"])).toEqual(token_logprobs);
    expect(Object.keys(top_logprobs[0])).toHaveLength(3);
    expect((await readChunks(COMPLETIONS, body)).flatMap(({ choices }) => choices[0].logprobs.text_offset)).toEqual([
      0, 4, 8,
    ]);
  });

  test("count cached tokens, which a cache_salt keeps apart", async () => {
    const cached = async (cache_salt?: string) =>
      (await answer(COMPLETIONS, { prompt: tinyPrompt(9, 70), max_tokens: 1, cache_salt })).usage.prompt_tokens_details
        .cached_tokens;
    expect([await cached(), await cached(), await cached("a"), await cached("a"), await cached("b")]).toEqual([
      0, 64, 0, 64, 0,
    ]);
  });
});

test("streamed text, joined, is the plain reply: no broken character, and no part of a stop string", async () => {
  const request = fc.record({ chat: fc.boolean(), seed: fc.nat(), n: fc.integer({ min: 1, max: 3 }), at: fc.nat(40) });
  const property = fc.asyncProperty(request, async ({ chat, seed, n, at }) => {
    const path = chat ? CHAT : COMPLETIONS;
    const body = {
      [chat ? "messages" : "prompt"]: chat ? user("你是谁") : "你是谁",
      seed,
      n,
      max_tokens: 60,
      ignore_eos: true,
    };
    const unstopped = readText((await answer(path, body)).choices[0]);
    const stop = [...unstopped].slice(at, at + 5).join("");
    const { choices } = await answer(path, { ...body, stop: [stop, ""] });
    expect(readText(choices[0])).toBe(unstopped.slice(0, unstopped.indexOf(stop)));

    const pieces = (await readChunks(path, { ...body, stop })).flatMap((chunk) => chunk.choices);
    for (const choice of choices) {
      const own = pieces.filter(({ index }) => index === choice.index);
      expect(own.map(readText).join("")).toBe(readText(choice));
      expect(own.map((piece) => piece.finish_reason).filter(Boolean)).toEqual([choice.finish_reason]);
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 12 });
});

test("lists its model, with the root that load generators read", async () => {
  const { data } = await (await fetch(`${server.url}/v1/models`)).json();
  expect(data).toMatchObject([{ id: MODEL_NAME, object: "model", root: server.engine.info.model, max_model_len: 256 }]);
  expect(await (await fetch(`${server.url}/v1/models/${MODEL_NAME}`)).json()).toEqual(data[0]);
  expect((await fetch(`${server.url}/v1/models/an/other`)).status).toBe(404);
});

test("tokenizes as lmdeploy and vLLM do", async () => {
  const { tokenizer } = server.engine;
  const ids = [...(await tokenizer.encode("你是谁"))];
  const bare = [...(await tokenizer.encode("你是谁", { addSpecialTokens: false }))];
  const chat = [...(await tokenizer.encodeChat(user("你是谁")))];
  expect(await answer("/v1/encode", { input: "你是谁" })).toEqual({ input_ids: ids, length: ids.length });
  expect(await answer("/v1/encode", { input: ["你是谁", ""], add_bos: false })).toEqual({
    input_ids: [bare, []],
    length: [bare.length, 0],
  });
  expect((await answer("/v1/encode", { input: "你是谁", do_preprocess: true })).input_ids).toEqual(chat);
  expect(await answer("/tokenize", { prompt: "你是谁" })).toMatchObject({
    tokens: ids,
    count: ids.length,
    max_model_len: 256,
  });
  expect(await answer("/detokenize", { tokens: bare })).toEqual({ prompt: "你是谁" });

  const { tokens, token_strs } = await answer("/tokenize", { messages: user("你是谁"), return_token_strs: true });
  expect(tokens).toEqual(chat);
  expect(token_strs).toEqual(expect.arrayContaining(["<|begin_of_text|>", "你", "bytes:\\xb0"]));
});
