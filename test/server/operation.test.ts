import { once } from "node:events";
import { cpSync, writeFileSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { join } from "node:path";
import { PassThrough } from "node:stream";
import { gzipSync } from "node:zlib";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import type { EngineStats } from "../../src/engine/types.ts";
import { jsonLines } from "../../src/server/log.ts";
import type { ServerOptions } from "../../src/server/server.ts";
import { scratchFolder } from "../bench/support.ts";
import { CUES, scriptedEngine } from "../engine/scripted-engine.ts";
import { tinyPrompt } from "../engine/tiny-engine.ts";
import { tokenizerFixture } from "../support/tiny-model.ts";
import {
  CHAT,
  COMPLETIONS,
  eventually,
  readEvents,
  scrapeMetrics,
  startTestServer,
  tinyServer,
  user,
} from "./support.ts";

/** Long enough never to end on its own. */
const ENDLESS = { prompt: [1], max_tokens: 400_000 };
const IDLE = { running: 0, waiting: 0, heldBlocks: 0 };

async function scripted(options: Partial<ServerOptions> = {}, engineOptions = {}) {
  const server = await startTestServer((await scriptedEngine({ stepMs: 2, ...engineOptions })).engine, options);
  onTestFinished(server.close);
  return server;
}

async function tiny(options: Partial<ServerOptions> = {}) {
  const server = await tinyServer(options);
  onTestFinished(server.close);
  return server;
}

function rawPost(body: object, path = COMPLETIONS): string {
  const json = JSON.stringify(body);
  return `POST ${path} HTTP/1.1\r\nHost: test\r\nContent-Length: ${json.length}\r\n\r\n${json}`;
}

/** A client that sends these bytes, and reads nothing until told to. */
function rawClient(url: string, bytes: string): Socket {
  const socket = connect(Number(new URL(url).port), "127.0.0.1").pause();
  socket.on("error", () => {}).write(bytes);
  onTestFinished(() => void socket.destroy());
  return socket;
}

describe("a client that leaves frees its place", () => {
  test.each([false, true])("while running or waiting, with stream %s", async (stream) => {
    const server = await scripted({}, { maxBatchSize: 2 });
    const running = rawClient(server.url, rawPost({ ...ENDLESS, stream, n: 2 }));
    await server.reaches({ running: 2 });
    const waiting = rawClient(server.url, rawPost({ ...ENDLESS, stream }));
    await server.reaches({ waiting: 1 });
    waiting.destroy();
    await server.reaches({ running: 2, waiting: 0 });
    running.destroy();
    await server.reaches(IDLE);
    expect((await scrapeMetrics(server.url))["vllm:request_success_total{abort}"]).toBe(3);
  });

  test.each([
    ["prefill", false],
    ["prefill", true],
    ["decode", false],
    ["decode", true],
  ])("within two steps of the abort reaching the worker, during %s, with overlap %s", async (stage, overlap) => {
    const server = await scripted({}, { overlap });
    const { engine } = server;
    const addRequest = engine.addRequest.bind(engine);
    // The stats command reaches the worker in the same message as the cancellation.
    const statsAtAbort = new Promise<EngineStats>((resolve) => {
      engine.addRequest = (request, hooks) => {
        addRequest(request, hooks);
        hooks.signal.addEventListener("abort", () => resolve(engine.stats()));
      };
    });
    const client = rawClient(server.url, rawPost(stage === "prefill" ? { prompt: Array(400_000).fill(1) } : ENDLESS));
    await server.reaches({ running: 1, ...(stage === "decode" && { outputTokens: expect.toSatisfy((n) => n > 0) }) });
    client.destroy();
    const then = await statsAtAbort;
    await server.reaches(IDLE);
    expect((await engine.stats()).steps - then.steps).toBeLessThanOrEqual(2);
    expect(then.outputTokens > 0).toBe(stage === "decode");
  });

  test("with pipelined requests, half a body, or its prompts still being tokenized", async () => {
    const server = await scripted();
    const pipelined = rawClient(server.url, rawPost(ENDLESS).repeat(3));
    await server.reaches({ running: 3 });
    pipelined.destroy();
    await server.reaches(IDLE);

    const real = await tiny();
    rawClient(real.url, rawPost(ENDLESS).slice(0, -5)).end();
    rawClient(real.url, rawPost({ prompt: Array(1000).fill("some words ".repeat(100)) })).end();
    await eventually(() => expect(real.logs.filter(({ outcome }) => outcome === "cancelled")).toHaveLength(2));
    expect(await real.engine.stats()).toMatchObject({ steps: 0 });
    expect(await scrapeMetrics(real.url)).toMatchObject({ "vllm:num_requests_waiting": 0 });
  });
});

test.each([
  [COMPLETIONS, { prompt: "Hi", bad_words: ["no"] }],
  [CHAT, { messages: user("Hi") }],
  ["/tokenize", { prompt: "Hi" }],
  ["/tokenize", { messages: user("Hi") }],
  ["/v1/encode", { input: "Hi" }],
  ["/v1/encode", { input: "Hi", do_preprocess: true }],
  ["/v2/models/ensemble/generate", { text_input: "Hi", max_tokens: 1, bad_words: ["no"] }],
])("a client that leaves %s cancels the tokenizing of %j", async (path, body) => {
  const server = await tiny();
  const signals: AbortSignal[] = [];
  // This tokenizer works until it is cancelled.
  server.engine.tokenizer.encode = server.engine.tokenizer.encodeChat = async (...args) => {
    const { signal } = args.at(-1);
    signals.push(signal);
    await once(signal, "abort");
    throw signal.reason;
  };
  const client = rawClient(server.url, rawPost(body, path));
  await eventually(() => expect(signals).not.toEqual([]));
  client.destroy();
  await eventually(() => expect(server.logs.at(-1)).toMatchObject({ outcome: "cancelled" }));
  expect(signals.filter(({ aborted }) => !aborted)).toEqual([]);
});

test("a client that stops reading holds up nobody, and later gets the rest in one chunk", async () => {
  // The name makes chunks large enough to fill the socket's buffers soon.
  const server = await scripted({ modelName: "m".repeat(20_000) }, { stepMs: 0 });
  const stalled = rawClient(
    server.url,
    rawPost({ prompt: [0], max_tokens: 5000, stream: true, return_token_ids: true }),
  );
  await server.reaches({ ...IDLE, outputTokens: 5000 });
  expect((await server.post(COMPLETIONS, { prompt: [1] })).status).toBe(200);

  server.drain();
  const text = Buffer.concat(await stalled.toArray()).toString();
  const chunks = [...text.matchAll(/"token_ids":(\[.*?\])/g)].map(([, ids]) => JSON.parse(ids));
  expect(chunks.flat()).toEqual(Array.from({ length: 5000 }, (_, index) => index + 1));
  expect(chunks.length).toBeLessThan(2500);
  expect(text).toContain("data: [DONE]");
});

test("a drain waits for a client that keeps reading, and drops one that has stopped", async () => {
  const server = await scripted({ modelName: "m".repeat(20_000) }, { stepMs: 0 });
  // Each choice has a chunk of its own, and together they overflow the socket's buffers.
  const post = rawPost({ prompt: Array(1000).fill([0]), max_tokens: 1, stream: true });
  const [reader] = [rawClient(server.url, post), rawClient(server.url, post)];
  await server.reaches({ ...IDLE, outputTokens: 2000 });
  vi.useFakeTimers({ toFake: ["setInterval", "clearInterval"] });
  onTestFinished(() => void vi.useRealTimers());
  server.drain();

  const chunks = [];
  let [bytes, checks] = [0, 0];
  for await (const chunk of reader) {
    chunks.push(chunk);
    bytes += chunk.length;
    // Ten seconds pass for every 6 MB that it reads.
    if (checks < 2 && bytes > 6e6 * (checks + 1)) {
      vi.advanceTimersByTime(10_000);
      checks++;
    }
  }
  expect(checks).toBe(2);
  expect(Buffer.concat(chunks).toString()).toContain("data: [DONE]");
  await server.stopped;
  expect(server.logs.filter(({ event }) => event === "dropped")).toMatchObject([{ connections: 1 }]);
});

test("large bodies share a budget, inflated or not, until their responses end", async () => {
  const server = await scripted({ bodyBudgetBytes: 1e6 });
  const large = { prompt: [1], user: "u".repeat(700_000) };
  const gzipped = { body: gzipSync(JSON.stringify(large)), headers: { "content-encoding": "gzip" } };
  const holder = rawClient(server.url, rawPost({ ...large, ...ENDLESS }));
  await server.reaches({ running: 1 });
  for (const init of [{}, gzipped]) {
    const refused = await server.post(COMPLETIONS, large, init);
    expect([refused.status, refused.headers.get("retry-after")]).toEqual([429, "1"]);
    expect((await refused.json()).error.message).toMatch(/1 MiB that large bodies may take/);
  }
  expect((await server.post(COMPLETIONS, { prompt: [1] })).status).toBe(200);

  holder.destroy();
  await server.reaches(IDLE);
  for (const init of [{}, gzipped, {}]) {
    const response = await server.post(COMPLETIONS, large, init);
    expect((await response.json()).choices).toHaveLength(1);
  }
});

test("a full queue is a 429 with Retry-After, until there is room again", async () => {
  const server = await scripted({ maxQueue: 2 }, { maxBatchSize: 1 });
  const filler = rawClient(server.url, rawPost({ ...ENDLESS, n: 3 }));
  await server.reaches({ running: 1, waiting: 2 });
  const refused = await server.post(COMPLETIONS, { prompt: [1], stream: true });
  expect([refused.status, refused.headers.get("retry-after")]).toEqual([429, "1"]);
  expect((await refused.json()).error.message).toMatch(/queue of 2 is full/);
  // Waiting would never help this one.
  expect((await server.post(COMPLETIONS, { prompt: [1], n: 4 })).status).toBe(400);
  expect(await scrapeMetrics(server.url)).toMatchObject({
    "vllm:num_requests_running": 1,
    "vllm:num_requests_waiting": 2,
    "vllm:kv_cache_usage_perc": expect.toSatisfy((share) => share > 0 && share < 1),
    "llmbench:requests_refused_total{overloaded}": 1,
  });
  filler.destroy();
  await server.reaches(IDLE);
  expect((await server.post(COMPLETIONS, { prompt: [1], n: 3 })).status).toBe(200);
});

test("by default 10,000 may wait", async () => {
  const server = await scripted({}, { maxBatchSize: 1 });
  rawClient(server.url, rawPost(ENDLESS));
  await server.reaches({ running: 1 });
  rawClient(server.url, rawPost({ prompt: Array(10).fill([1]), n: 100 }).repeat(10));
  await eventually(async () => expect((await scrapeMetrics(server.url))["vllm:num_requests_waiting"]).toBe(10_000));
  expect((await server.post(COMPLETIONS, { prompt: [1] })).status).toBe(429);
});

test("a prompt that takes for ever to tokenize pauses no stream", async () => {
  const folder = scratchFolder();
  cpSync(tokenizerFixture("llama3"), folder, { recursive: true });
  const loop = (body: string) => `{% for i in range(10000) %}${body}{% endfor %}`;
  writeFileSync(join(folder, "tokenizer_config.json"), JSON.stringify({ chat_template: loop(loop(loop(""))) }));
  const server = await tinyServer({}, { tokenizer: folder });
  onTestFinished(() => server.engine.tokenizer.close().then(server.close));

  rawClient(server.url, rawPost({ messages: user("Hi") }, CHAT));
  await eventually(async () => expect((await scrapeMetrics(server.url))["vllm:num_requests_waiting"]).toBe(1));
  const body = { prompt: [1], max_tokens: 20, ignore_eos: true, stream: true };
  const events = await readEvents(await server.post(COMPLETIONS, body));
  expect(events.slice(-2)).toMatchObject([{ choices: [{ finish_reason: "length" }] }, "[DONE]"]);
  expect((await scrapeMetrics(server.url))["vllm:num_requests_waiting"]).toBe(1);
});

test("keys guard every route but the probes", async () => {
  const server = await scripted({ apiKeys: ["one", "two"] });
  const status = async (path: string, authorization = "") =>
    (await server.post(path, { prompt: [1] }, { headers: { authorization } })).status;
  for (const path of [COMPLETIONS, CHAT, "/tokenize", "/v1/encode", "//v1/completions/", "/nowhere"]) {
    expect([await status(path), await status(path, "Bearer on"), await status(path, "one")], path).toEqual([
      401, 401, 401,
    ]);
  }
  expect([await status(COMPLETIONS, "Bearer one"), await status(COMPLETIONS, "bearer two")]).toEqual([200, 200]);
  const got = await Promise.all(["/v1/models", "/health", "/metrics"].map((path) => fetch(server.url + path)));
  expect(got.map(({ status }) => status)).toEqual([401, 200, 200]);
});

test("a key hits only the prefixes that it cached itself, on every protocol", async () => {
  const server = await tiny({ apiKeys: ["one", "two", "three"] });
  const prompt = "The quick brown fox jumps over the lazy dog. ".repeat(5);
  async function hits(authorization: string, path: string, body: object) {
    expect((await server.post(path, body, { headers: { authorization } })).status).toBe(200);
    return server.logs.at(-1).cachedTokens > 0;
  }
  const openAi = { prompt, max_tokens: 1 };
  expect([
    await hits("Bearer one", COMPLETIONS, openAi),
    await hits("bearer  one", COMPLETIONS, openAi),
    await hits("Bearer two", "/mii/tiny", { prompts: prompt, max_new_tokens: 1 }),
    await hits("Bearer three", "/v2/models/ensemble/generate", { text_input: prompt, max_tokens: 1 }),
    await hits("Bearer three", COMPLETIONS, openAi),
    await hits("Bearer one", COMPLETIONS, { ...openAi, cache_salt: "shared" }),
    await hits("Bearer two", COMPLETIONS, { ...openAi, cache_salt: "shared" }),
  ]).toEqual([false, true, false, false, true, false, false]);
});

test.each([
  [undefined, "http://localhost:5173", "http://localhost:5173"],
  [undefined, "https://localhost.example.com", null],
  [["https://a.example"], "https://a.example", "https://a.example"],
  [["https://a.example"], "http://localhost", null],
  [["*"], "https://b.example", "*"],
])("with origins %j, a page of %s is allowed as %s", async (allowOrigins, origin, allowed) => {
  const server = await scripted({ allowOrigins, apiKeys: ["key"] });
  const asks = { "access-control-request-method": "POST", "access-control-request-headers": "authorization" };
  const preflight = await fetch(server.url + CHAT, { method: "OPTIONS", headers: { origin, ...asks } });
  expect([preflight.status, preflight.headers.get("access-control-allow-headers")]).toEqual([204, "authorization"]);
  const send = (authorization: string) =>
    server.post(COMPLETIONS, { prompt: [1], stream: true }, { headers: { origin, authorization } });
  for (const { headers } of [preflight, await send("Bearer key"), await send("")]) {
    expect(headers.get("access-control-allow-origin")).toBe(allowed);
  }
});

test("draining turns newcomers away and waits for open requests, until an abort ends them with an error", async () => {
  const server = await scripted();
  const streamed = readEvents(await server.post(COMPLETIONS, { ...ENDLESS, stream: true }));
  const plain = server.post(COMPLETIONS, ENDLESS);
  const silent = rawClient(server.url, "").resume();
  await server.reaches({ running: 2 });
  server.drain();
  expect((await fetch(`${server.url}/health`)).status).toBe(503);
  expect((await server.post(COMPLETIONS, { prompt: [1] })).status).toBe(503);
  expect(await server.engine.stats()).toMatchObject({ running: 2 });

  const closed = once(silent, "close");
  server.abort();
  const error = { code: 503, message: "The server was stopped before this request finished." };
  expect((await streamed).slice(-2)).toMatchObject([{ error }, "[DONE]"]);
  expect(await (await plain).json()).toMatchObject({ error });
  expect(await server.stopped).toBeUndefined();
  await closed;
});

test.each([
  ["fails", CUES.failStep, /the device fell over/],
  ["dies", CUES.exit, /exited with code 7/],
])("when the engine %s, every open request gets the cause, and the server stops", async (_, cue, cause) => {
  const server = await scripted({}, { maxBatchSize: 3 });
  const streamed = readEvents(await server.post(COMPLETIONS, { ...ENDLESS, stream: true }));
  const plain = server.post(COMPLETIONS, ENDLESS);
  await server.reaches({ running: 2 });
  const runningAndWaiting = server.post(COMPLETIONS, { prompt: [cue], n: 4, stream: true });

  const error = { code: 500, message: expect.stringMatching(cause) };
  expect((await streamed).slice(-2)).toMatchObject([{ error }, "[DONE]"]);
  for (const response of [plain, runningAndWaiting]) expect(await (await response).json()).toMatchObject({ error });
  expect(await server.stopped).toMatch(cause);
});

test("a stuck engine first fails the health check, and then its requests", async () => {
  const server = await scripted({}, { watchdogTickMs: 40 });
  const stuck = server.post(COMPLETIONS, { prompt: [CUES.hang] });
  await eventually(async () => expect((await (await fetch(`${server.url}/health`)).json()).reason).toMatch(/progress/));
  expect((await (await stuck).json()).error.message).toMatch(/stalled/);
  expect(await server.stopped).toMatch(/stalled/);
});

test("one sequence's failure ends its own request, and no other", async () => {
  const server = await scripted();
  const body = { ...ENDLESS, prompt: [[1], [CUES.noToken - 3]], stream: true };
  const events = await readEvents(await server.post(COMPLETIONS, body));
  expect(events.slice(-2)).toMatchObject([{ error: { message: expect.stringMatching(/^No token/) } }, "[DONE]"]);
  await server.reaches(IDLE);
  expect((await server.post(COMPLETIONS, { prompt: [1] })).status).toBe(200);
});

test("a server whose tokenizer has ended stops", async () => {
  const server = await tiny();
  await server.engine.tokenizer.close();
  expect(await server.stopped).toMatch(/tokenizer/);
});

test("metrics count what was served", async () => {
  const server = await tiny();
  const body = { prompt: tinyPrompt(1, 40), max_tokens: 5, ignore_eos: true };
  for (const stream of [false, true]) await (await server.post(COMPLETIONS, { ...body, stream })).text();
  const metrics = await scrapeMetrics(server.url);
  expect(metrics).toMatchObject({
    "vllm:prompt_tokens_total": 80,
    "vllm:generation_tokens_total": 10,
    "vllm:prefix_cache_queries_total": 80,
    "vllm:prefix_cache_hits_total": 32,
    "vllm:request_success_total{length}": 2,
    "vllm:time_to_first_token_seconds_count": 2,
    "vllm:inter_token_latency_seconds_count": 8,
    "vllm:time_per_output_token_seconds_count": 8,
    // This is the last bucket, +Inf.
    "vllm:inter_token_latency_seconds_bucket": 8,
    "vllm:request_prompt_tokens_sum": 80,
    "vllm:request_max_num_generation_tokens_sum": 10,
    "vllm:kv_cache_usage_perc": 0,
  });
  const seconds = (name: string) => metrics[`vllm:${name}_seconds_sum`];
  expect(seconds("request_queue_time")).toBeGreaterThan(0);
  expect(seconds("inter_token_latency")).toBeGreaterThan(0);
  const parts = seconds("request_queue_time") + seconds("request_prefill_time") + seconds("request_decode_time");
  expect(parts).toBeCloseTo(seconds("e2e_request_latency"), 6);
});

describe("the log", () => {
  test.each([false, true])("has a line a request, with prompts only if logPrompts is true (%s)", async (logPrompts) => {
    const server = await tiny({ logPrompts });
    const headers = { "x-request-id": "mine" };
    const response = await server.post(
      CHAT,
      { messages: user("secret"), max_tokens: 2, ignore_eos: true },
      { headers },
    );
    expect(response.headers.get("x-request-id")).toBe("mine");
    await server.post(CHAT, { messages: { content: "secret" } });
    await server.post(CHAT, { messages: user("secret"), top_k: -2 });
    const lines = server.logs.filter(({ event }) => event === "request");
    expect(lines).toMatchObject([
      { level: "info", id: "mine", protocol: "openai", outcome: "completed", outputTokens: 2 },
      { level: "warning", outcome: "invalid", field: "messages" },
      { level: "warning", outcome: "invalid", field: "top_k" },
    ]);
    expect(lines.map((line) => JSON.stringify(line).includes("secret"))).toEqual(Array(3).fill(logPrompts));
  });

  test("drops and counts lines while nobody reads it", async () => {
    const out = new PassThrough({ encoding: "utf8" });
    const log = jsonLines(out, () => true);
    for (let line = 0; line < 100; line++) log("info", "x".repeat(100_000));
    const reading = out.toArray();
    await once(out, "drain");
    log("info", "last");
    out.end();
    const lines = (await reading).join("").trimEnd().split("\n");
    expect(lines.length).toBeLessThan(50);
    expect(JSON.parse(lines.at(-1))).toMatchObject({ event: "last", linesDropped: 101 - lines.length });
  });
});
