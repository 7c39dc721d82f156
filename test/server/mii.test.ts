import { status } from "@grpc/grpc-js";
import { afterAll, beforeAll, expect, test } from "vitest";
import type { Result } from "../../src/index.ts";
import { grpcClient, miiRequest, readToEnd } from "./grpc-support.ts";
import { type TinyServer, tinyServer } from "./support.ts";

const PROMPTS = ["The quick brown fox", "Hello"];
const GREEDY = { max_new_tokens: 10, do_sample: false };

let server: TinyServer;
let expected: Result[];
const rest = async (body) => (await server.post("/mii/tiny", { prompts: PROMPTS, ...GREEDY, ...body })).json();

beforeAll(async () => {
  server = await tinyServer({ grpcPort: 0 });
  expected = await server.pipe.generate(PROMPTS, { maxTokens: 10 });
});
afterAll(() => server.close());

test("REST and GeneratorReply answer each prompt, in order", async () => {
  expect(await rest({ top_k: null })).toEqual(
    expected.map(({ text, promptTokens }) => ({
      generated_text: text,
      prompt_length: promptTokens,
      generated_length: 10,
      finish_reason: "length",
    })),
  );
  const { response } = await grpcClient(server).ask("GeneratorReply", miiRequest(PROMPTS, GREEDY));
  expect(response).toMatchObject(
    expected.map(({ text, promptTokens }) => ({ response: text, prompt_tokens: promptTokens, generated_tokens: 10 })),
  );
});

test("a stream has running counts, and ends with an empty message that gives the reason", async () => {
  const call = grpcClient(server).miiStream(miiRequest(PROMPTS[0], { ...GREEDY, stream: true }));
  const { messages, code } = await readToEnd(call);
  const replies = messages.map(({ response }) => response[0]);
  expect(code).toBe(status.OK);
  expect(replies.pop()).toMatchObject({ response: "", finish_reason: "length", generated_tokens: 10 });
  expect(replies.map(({ response }) => response).join("")).toBe(expected[0].text);
  expect(replies.at(-1).generated_tokens).toBe(10);
  for (const reply of replies)
    expect(reply).toMatchObject({ finish_reason: "none", prompt_tokens: expected[0].promptTokens });
});

test("max_length counts the prompt, return_full_text repeats it, and stop ends the answer", async () => {
  const [{ text, promptTokens }] = expected;
  const one = async (body) => (await rest({ prompts: PROMPTS[0], ...body }))[0];
  expect(await one({ max_length: promptTokens + 3 })).toMatchObject({ generated_length: 3 });
  expect(await one({ return_full_text: true })).toMatchObject({ generated_text: PROMPTS[0] + text });
  const stop = /[a-z]{2}/.exec(text)[0];
  expect(await one({ stop })).toMatchObject({ generated_text: text.split(stop)[0], finish_reason: "stop" });
});

test("it samples unless told not to, as MII does", async () => {
  const replies = await rest({ prompts: Array(8).fill(PROMPTS[0]), do_sample: undefined });
  expect(new Set(replies.map((reply) => reply.generated_text)).size).toBeGreaterThan(1);
});

test.each([
  [{ num_beams: 2 }, "'num_beams' is not supported"],
  [{ max_length: 2 }, "max_length (2) must be above"],
  [{ max_new_tokens: 0 }, "max_new_tokens must be"],
  [{ do_sample: "no" }, "do_sample must be true or false"],
  [{ top_p: 1.5 }, "top_p must be"],
])("%j is refused by name on every call", async (kwargs, words) => {
  const response = await server.post("/mii/tiny-mii-deployment", { prompts: PROMPTS[0], ...kwargs });
  expect([response.status, await response.json()]).toEqual([400, { message: expect.stringContaining(words) }]);
  const client = grpcClient(server);
  const refusal = { code: status.INVALID_ARGUMENT, details: expect.stringContaining(words) };
  await expect(client.ask("GeneratorReply", miiRequest(PROMPTS[0], kwargs))).rejects.toMatchObject(refusal);
  expect(await readToEnd(client.miiStream(miiRequest(PROMPTS[0], { ...kwargs, stream: true })))).toMatchObject(refusal);
});

test("what MII would drop in silence is refused, and so is another deployment", async () => {
  const call = grpcClient(server).miiStream(miiRequest(PROMPTS, { stream: true }));
  expect((await readToEnd(call)).details).toContain("one prompt, not 2");
  expect((await rest({ stream: true })).message).toContain("stream is not supported over REST");
  const other = await server.post("/mii/other", { prompts: PROMPTS });
  expect([other.status, (await other.json()).message]).toEqual([404, expect.stringContaining("/mii/tiny")]);
});

test("over gRPC, a prompt or a setting that is not UTF-8 is refused, and any that is passes", async () => {
  const client = grpcClient(server);
  const latin1 = Buffer.from("café", "latin1");
  for (const [name, request] of Object.entries({
    request: miiRequest([latin1], GREEDY),
    stop: { ...miiRequest("Hi"), query_kwargs: { stop: { svalue: latin1 } } },
  })) {
    const refusal = { code: status.INVALID_ARGUMENT, details: expect.stringMatching(`^${name} .* not UTF-8`) };
    await expect(client.ask("GeneratorReply", request)).rejects.toMatchObject(refusal);
    expect(await readToEnd(client.miiStream(request))).toMatchObject(refusal);
  }
  const prompt = "café \ufffd";
  const { response } = await client.ask("GeneratorReply", miiRequest(prompt, { ...GREEDY, return_full_text: true }));
  expect(response[0].response.slice(0, prompt.length)).toBe(prompt);
});
