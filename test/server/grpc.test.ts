import { once } from "node:events";
import { request } from "node:http";
import { createServer } from "node:net";
import { status } from "@grpc/grpc-js";
import { expect, onTestFinished, test } from "vitest";
import { CUES } from "../engine/scripted-engine.ts";
import {
  grpcClient,
  inferRequest,
  isFinal,
  miiRequest,
  readOutputs,
  readToEnd,
  scriptedGrpcServer,
} from "./grpc-support.ts";
import { eventually, readEvents } from "./support.ts";

const ENDLESS = 400_000;
const triton = (maxTokens, id = "") =>
  inferRequest({ text_input: "1", max_tokens: maxTokens, stream: true, return_num_output_tokens: true }, { id });
const mii = (maxTokens) => miiRequest("1", { max_new_tokens: maxTokens, stream: true });
const tokensIn = (messages) =>
  messages.reduce((sum, { infer_response }) => sum + readOutputs(infer_response).num_output_tokens[0], 0);

const BODIES = {
  "/v2/models/ensemble/generate": (max_tokens) => ({ text_input: "1", max_tokens }),
  "/v2/models/ensemble/generate_stream": (max_tokens) => ({ text_input: "1", max_tokens, stream: true }),
  "/v2/models/ensemble/infer": (maxTokens) => ({ inputs: triton(maxTokens).inputs }),
  "/mii/tiny": (max_new_tokens) => ({ prompts: ["1"], max_new_tokens }),
};
const ROUTES = Object.keys(BODIES);

/** The status, and the error message from the place where that protocol's clients read it. */
async function readError(path, pending) {
  const response = await pending;
  return [response.status, (await response.json())[path.startsWith("/mii") ? "message" : "error"]];
}

function tritonStream(client, ...requests) {
  const call = client.tritonStream();
  for (const request of requests) call.write(request);
  return call;
}

test("26 requests on one stream all run at once, and cancelling it frees their blocks", async () => {
  const server = await scriptedGrpcServer({}, { maxBatchSize: 32 });
  const call = tritonStream(grpcClient(server), ...Array.from({ length: 26 }, (_, id) => triton(ENDLESS, `${id}`)));
  const started = new Set();
  call.on("data", (message) => started.add(isFinal(message) ? "finished" : message.infer_response.id));
  await eventually(() => expect(started.size).toBe(26));
  expect(started.has("finished")).toBe(false);
  await server.reaches({ running: 26 });
  call.cancel();
  await server.reaches({ running: 0, waiting: 0, heldBlocks: 0 });
  expect(server.logs.filter(({ outcome }) => outcome === "cancelled")).toHaveLength(26);
});

test.each([
  ["ModelInfer", (client) => client.start("ModelInfer", triton(ENDLESS))],
  ["GeneratorReply", (client) => client.start("GeneratorReply", mii(ENDLESS))],
  ["GeneratorReplyStream", (client) => client.miiStream(mii(ENDLESS))],
])("cancelling %s ends its request", async (_, start) => {
  const server = await scriptedGrpcServer();
  const call = start(grpcClient(server));
  await server.reaches({ running: 1 });
  call.cancel();
  await server.reaches({ running: 0, heldBlocks: 0 });
  expect(server.logs.at(-1)).toMatchObject({ outcome: "cancelled" });
});

test("leaving any HTTP route ends its request", async () => {
  const server = await scriptedGrpcServer();
  const leave = new AbortController();
  for (const path of ROUTES) server.post(path, BODIES[path](ENDLESS), { signal: leave.signal }).catch(() => {});
  await server.reaches({ running: ROUTES.length });
  leave.abort();
  await server.reaches({ running: 0, heldBlocks: 0 });
});

/** Every response repeats its request's id, so a few of these fill a connection. */
const LONG_ID = "-1".padEnd(20_000);

/** grpc-js applies backpressure only once the client has begun to read, and buffers 16 messages first. */
function stalled(call) {
  call.read(0);
  return call;
}

test("a reader that stops holds up nobody, and later gets every token in a few messages", async () => {
  const server = await scriptedGrpcServer();
  const call = stalled(tritonStream(grpcClient(server), triton(500, LONG_ID)).end());
  await eventually(() => expect(server.logs.at(-1)).toMatchObject({ outcome: "completed", outputTokens: 500 }));
  await server.reaches({ heldBlocks: 0 });
  const { messages } = await readToEnd(call);
  expect(tokensIn(messages)).toBe(500);
  expect(messages.length).toBeLessThan(60);
});

test("a client that sends and never reads is made to wait, and loses nothing", async () => {
  const server = await scriptedGrpcServer({}, { maxBatchSize: 256 });
  const answered = () => server.logs.filter(({ event }) => event === "request").length;
  const call = stalled(tritonStream(grpcClient(server), ...Array(60).fill(triton(1, LONG_ID))));
  await eventually(() => expect(answered()).toBe(60));
  const requests = Array.from({ length: 1200 }, (_, id) => triton(1, `${id}`));
  for (const request of requests) call.write(request);
  call.end();
  await eventually(async () => {
    const before = answered();
    await new Promise((resolve) => setTimeout(resolve, 300));
    expect(before).toBeGreaterThan(1000);
    expect(answered()).toBe(before);
  });
  expect(answered()).toBeLessThan(1150);
  const finals = (await readToEnd(call)).messages.filter(isFinal);
  expect(finals.map(({ infer_response }) => Number(infer_response.id)).sort((a, b) => a - b)).toEqual([
    ...Array(60).fill(-1),
    ...requests.keys(),
  ]);
});

test("a key guards everything but health, on both transports", async () => {
  const server = await scriptedGrpcServer({ apiKeys: ["secret"] });
  for (const headers of [{}, { authorization: "Bearer wrong" }]) {
    const client = grpcClient(server, headers);
    for (const method of ["ModelInfer", "GeneratorReply", "ModelMetadata", "ModelConfig", "RepositoryIndex"]) {
      await expect(client.ask(method)).rejects.toMatchObject({ code: status.UNAUTHENTICATED });
    }
    for (const call of [() => tritonStream(client, triton(1)), () => client.miiStream(mii(1))]) {
      expect(await readToEnd(call())).toMatchObject({ messages: [], code: status.UNAUTHENTICATED });
    }
    expect(await client.ask("ServerReady")).toEqual({ ready: true });
    for (const path of ROUTES) {
      expect(await readError(path, server.post(path, {}, { headers }))).toEqual([
        401,
        expect.stringContaining("API key"),
      ]);
    }
  }
  const fetchStatus = async (path) => (await fetch(server.url + path)).status;
  const paths = [
    "/v2/models/ensemble",
    "/v2/models/ensemble/config",
    "/v2/models/ensemble/ready",
    "/v2/health/ready",
    "/healthz",
  ];
  expect(await Promise.all(paths.map(fetchStatus))).toEqual([401, 401, 200, 200, 200]);
  const allowed = grpcClient(server, { authorization: "Bearer secret" });
  expect(tokensIn((await readToEnd(tritonStream(allowed, triton(3)).end())).messages)).toBe(3);
});

test("a full queue and a message past the limit are refused at once", async () => {
  const server = await scriptedGrpcServer({ maxQueue: 1 }, { maxBatchSize: 1 });
  const client = grpcClient(server);
  const huge = miiRequest("1".repeat(32 * 2 ** 20));
  await expect(client.ask("GeneratorReply", huge)).rejects.toMatchObject({ code: status.RESOURCE_EXHAUSTED });

  const other = grpcClient(server);
  tritonStream(other, triton(ENDLESS), triton(ENDLESS));
  await server.reaches({ running: 1, waiting: 1 });
  await expect(other.ask("GeneratorReply", mii(1))).rejects.toMatchObject({ code: status.RESOURCE_EXHAUSTED });
  for (const path of ROUTES) {
    const pending = server.post(path, BODIES[path](1));
    expect(await readError(path, pending)).toEqual([429, expect.stringContaining("queue of 1 is full")]);
    expect((await pending).headers.get("retry-after")).toBe("1");
  }
  for (const path of ROUTES.slice(-2)) {
    const declared = request(server.url + path, { method: "POST", headers: { "content-length": 2 ** 25 + 1 } });
    declared.flushHeaders();
    const [response] = await once(declared, "response");
    const pending = new Response(Buffer.concat(await response.toArray()), { status: response.statusCode });
    expect(await readError(path, pending)).toEqual([413, expect.stringContaining("32 MiB")]);
    declared.destroy();
  }
  const { messages } = await readToEnd(tritonStream(grpcClient(server), triton(1)).end());
  expect(messages).toMatchObject([{ error_message: expect.stringContaining("queue of 1 is full") }]);
});

test("a message may be long in its text, but not in its parts", async () => {
  const client = grpcClient(await scriptedGrpcServer());
  const long = "1".padEnd(2 ** 21);
  expect((await client.ask("GeneratorReply", miiRequest(long, { max_new_tokens: 1 }))).response).toHaveLength(1);
  expect((await client.ask("ModelInfer", inferRequest({ text_input: long, max_tokens: 1 }))).outputs).toHaveLength(1);

  const refusal = { code: status.RESOURCE_EXHAUSTED, details: expect.stringContaining("may have 1000000 bytes") };
  await expect(client.ask("GeneratorReply", miiRequest(Array(510_000).fill("")))).rejects.toMatchObject(refusal);
  const inputs = [{ name: "stop_token_ids", contents: { int_contents: Array(120_000).fill(-1) } }];
  expect(await readToEnd(tritonStream(client, { inputs }))).toMatchObject(refusal);
});

test("draining finishes what is open, refuses what is new, and closes streams that are left open", async () => {
  const server = await scriptedGrpcServer();
  const client = grpcClient(server);
  const holder = client.start("ModelInfer", triton(ENDLESS));
  await server.reaches({ running: 1 });
  const call = tritonStream(client, triton(300, "early"));
  const [open, idle] = [readToEnd(call), readToEnd(client.tritonStream())];
  await once(call, "data");
  server.drain();
  await eventually(async () => expect(await client.ask("ServerReady")).toEqual({ ready: false }));
  await expect(client.ask("GeneratorReply", mii(1))).rejects.toMatchObject({ code: status.UNAVAILABLE });
  for (const path of ROUTES) {
    expect(await readError(path, server.post(path, BODIES[path](1)))).toEqual([503, "The server is shutting down."]);
  }
  const logged = server.logs.length;
  expect(await (await fetch(`${server.url}/healthz`)).json()).toEqual({ message: "The server is shutting down." });
  expect((await fetch(`${server.url}/v2/health/ready`)).status).toBe(503);
  expect(server.logs.slice(logged).filter(({ outcome }) => outcome === "unavailable")).toEqual([]);
  holder.cancel();

  const { messages, code } = await open;
  expect([tokensIn(messages), isFinal(messages.at(-1)), code]).toEqual([300, true, status.UNAVAILABLE]);
  expect(await idle).toMatchObject({ code: status.UNAVAILABLE, details: "The server is shutting down." });
  expect(await server.stopped).toBeUndefined();
});

test.each([
  ["a second signal", (server) => server.abort(), "was stopped before", status.UNAVAILABLE],
  ["the engine's death", ({ engine }) => void engine.generate({ tokenIds: [CUES.exit] }), "engine", status.INTERNAL],
])("%s gives every open request an error", async (_, end, words, code) => {
  const server = await scriptedGrpcServer();
  const client = grpcClient(server);
  const open = Promise.all([
    readToEnd(tritonStream(client, triton(ENDLESS))),
    readToEnd(client.miiStream(mii(ENDLESS))),
    client.ask("ModelInfer", triton(ENDLESS)).catch((error) => error),
  ]);
  const http = await server.post("/v2/models/ensemble/generate_stream", {
    text_input: "1",
    max_tokens: ENDLESS,
    stream: true,
  });
  await server.reaches({ running: 4 });
  end(server);

  const said = expect.stringContaining(words);
  const [stream, ...others] = await open;
  expect(stream.messages.filter(isFinal)).toMatchObject([{ error_message: said }]);
  for (const other of others) expect(other).toMatchObject({ code, details: said });
  expect((await readEvents(http)).at(-1)).toEqual({ error: said });
  await server.stopped;
});

test("a busy port is reported with its flag", async () => {
  const busy = createServer().listen(0, "127.0.0.1");
  onTestFinished(() => void busy.close());
  await once(busy, "listening");
  await expect(scriptedGrpcServer({ grpcPort: busy.address().port })).rejects.toThrow(/port is in use.*--grpc-port/);
});

test("Triton's max_tokens, and not the context length, decides whether log-probabilities pass their limit", async () => {
  const client = grpcClient(await scriptedGrpcServer());
  const ask = (max_tokens) =>
    client.ask("ModelInfer", inferRequest({ text_input: Array(4).fill(["1"]), max_tokens, return_log_probs: true }));
  expect(readOutputs(await ask(2)).text_output).toHaveLength(4);
  await expect(ask(ENDLESS)).rejects.toThrow(/return_log_probs could come to 1600000 values.*Lower max_tokens/);
});

test("a base URL that ends in a slash still gets errors in its protocol's format", async () => {
  const server = await scriptedGrpcServer();
  for (const path of ROUTES) {
    expect(await readError(path, server.post(`/${path}`, {}))).toEqual([400, expect.any(String)]);
  }
});
