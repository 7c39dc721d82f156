import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { prepareEngine } from "../../src/engine/loader.ts";
import { packagePath } from "../../src/paths.ts";
import { MODEL_NAME, startTestServer, type TinyServer, tinyServer, user } from "../server/support.ts";
import { imagePath } from "../support/images.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { askPeer, runPeer } from "./run.ts";

let server: TinyServer;
let replies: Awaited<ReturnType<typeof askPeer>>;
beforeAll(async () => {
  server = await tinyServer({ apiKeys: ["key"] });
  replies = await askPeer("openai", server.url);
});
afterAll(() => server.close());

/** The first of a prompt's two choices, which has the request's own seed. */
const firstChoice = async (prompt) =>
  (await server.pipe.generate(prompt, { temperature: 1, topK: 20, seed: 7, maxTokens: 12, ignoreEos: true }))[0];

test("the openai SDK reads a chat, and assembles the same from its stream", async () => {
  const { model, chat, assembledChat } = replies;
  const { text, promptTokens } = await firstChoice({ messages: user("你是谁") });
  expect(model).toBe(MODEL_NAME);
  expect(chat.choices).toMatchObject([{ message: { role: "assistant", content: text } }, { finish_reason: "length" }]);
  expect(chat.choices[0].logprobs.content).toHaveLength(12);
  expect(chat.usage).toMatchObject({ prompt_tokens: promptTokens, completion_tokens: 24 });
  expect(assembledChat).toMatchObject({ choices: chat.choices, usage: { total_tokens: chat.usage.total_tokens } });
});

test("it reads completions of a list, and streams those of token ids", async () => {
  const { completion, completionChunks } = replies;
  const [first, second] = [await firstChoice("Hello"), await firstChoice("你是谁")];
  expect(completion.choices).toMatchObject([{ text: first.text }, {}, { text: second.text }, {}]);
  const pieces = completionChunks.flatMap(({ choices }) => choices).filter(({ index }) => index === 0);
  expect(pieces.map(({ text }) => text).join("")).toBe((await firstChoice({ tokenIds: [1, 2, 3] })).text);
  expect(completionChunks.at(-1).usage).toMatchObject({ prompt_tokens: 3, completion_tokens: 24 });
});

test("its parse gives Pydantic models, streamed or not", () => {
  const { orders, streamedOrders } = replies;
  expect(new Set(orders.map(({ id }) => id)).size).toBe(5);
  expect(streamedOrders).toEqual(orders);
});

test("it raises its own errors, with the field at fault", () => {
  expect(replies.refusals).toEqual([
    ["AuthenticationError", null],
    ["NotFoundError", "model"],
    ["BadRequestError", "temperature"],
    ["BadRequestError", "modalities"],
  ]);
});

test("it sends images, in a message and in a history", async () => {
  const prepared = await prepareEngine(tinyModel("idefics3"), { threads: 1 });
  const engine = await prepared.start();
  const own = await startTestServer(engine);
  onTestFinished(() => own.close().then(prepared.close));
  const script = packagePath("test/peers/openai-images_peer.py");
  const paths = ["exif-6.jpg", "lossy.webp"].map(imagePath);
  const { first, followUp, refusal } = JSON.parse(await runPeer("openai", "python", [script, own.url, ...paths]));
  const [photo, other] = paths.map((image) => ({ type: "image" as const, image }));
  const question = { role: "user", content: [photo, { type: "text" as const, text: "What is it?" }] };
  const history = [question, { role: "assistant", content: "A photo." }, { role: "user", content: [other] }];
  const results = await engine.generate([{ messages: [question] }, { messages: history }], { maxTokens: 8 });
  expect([first, followUp]).toMatchObject(
    results.map(({ text, promptTokens }) => ({
      choices: [{ message: { content: text } }],
      usage: { prompt_tokens: promptTokens },
    })),
  );
  expect(followUp.usage.prompt_tokens_details.cached_tokens).toBeGreaterThan(0);
  expect(refusal).toEqual(["BadRequestError", "messages[0].content[0]"]);
});

test("Prometheus's parser finds what Kubernetes inference routers read", () => {
  const gauge = { type: "gauge", labels: { model_name: MODEL_NAME } };
  const { blockSize, blockCount } = server.engine.info;
  expect(replies.metrics).toMatchObject({
    "vllm:num_requests_waiting": gauge,
    "vllm:num_requests_running": gauge,
    "vllm:kv_cache_usage_perc": gauge,
    "vllm:cache_config_info": { labels: { block_size: String(blockSize), num_gpu_blocks: String(blockCount) } },
    "vllm:generation_tokens": { type: "counter" },
    "vllm:time_to_first_token_seconds": { type: "histogram" },
  });
});
