import { setImmediate, setTimeout } from "node:timers/promises";
import fc from "fast-check";
import { expect, test } from "vitest";
import { cutAt } from "../support.ts";
import { chatWith, DONE, delta, event, GOOD_STREAM, REQUEST, scriptedServer } from "./scripted-server.ts";

async function replyTo(body, status = 200) {
  const { url } = await scriptedServer((response) => response.writeHead(status).end(body));
  return (await chatWith(url))();
}

const usage = { prompt_tokens: 9, completion_tokens: 4 };
const usageEvent = event({ choices: [], usage });
const piece = (text, finish = null, more = {}) => event({ choices: [{ text, finish_reason: finish }], ...more });
const zeros = { usage: { prompt_tokens: 0, completion_tokens: 0 } };
const [one, two] = [{ content: "one two " }, { content: "三四" }];

test.each([
  ["vLLM", [delta({ role: "assistant", content: "" }), delta(one), delta(two, "length"), usageEvent, DONE]],
  ["SGLang", [delta(one), delta(two), delta({ content: null }, "length"), usageEvent, event({ choices: [] }), DONE]],
  ["lmdeploy", [event({ choices: [{ delta: one }], usage: null }), delta(two, "length"), usageEvent, DONE]],
  ["llama.cpp", [piece(one.content), piece(two.content), piece("", "length", { usage, timings: {} }), DONE]],
  ["TGI", [":\n\n", piece(one.content, ""), piece(two.content, "length", { usage }), DONE]],
  ["Ollama", [piece(one.content, null, zeros), piece(two.content, "length", zeros), usageEvent, DONE]],
  ["reasoning", [delta({ reasoning: one.content }), delta({ reasoning_content: two.content }, "length"), usageEvent]],
  [
    "both names of reasoning, and a tool call",
    [
      delta({ reasoning: one.content, reasoning_content: one.content }),
      delta({ tool_calls: [{ function: { arguments: two.content } }] }, "length"),
      usageEvent.trimEnd(),
    ],
  ],
])("a stream of %s has two chunks, and the server's counts", async (name, events) => {
  const reply = await replyTo(events.join(""));
  expect(reply.text).toBe(name.includes("reasoning") ? "" : "one two 三四");
  expect(reply).toMatchObject({ outcome: "completed", finishReason: "length" });
  expect(reply).toMatchObject({ inputTokens: 9, outputTokens: 4, tokenSource: "usage", inputSource: undefined });
  expect(reply.chunksMs).toHaveLength(2);
});

test("an answer in one piece is one chunk", async () => {
  const counts = { ...usage, prompt_tokens_details: { cached_tokens: 8 } };
  const reply = await replyTo(JSON.stringify({ choices: [{ message: one }], usage: counts }, null, 2));
  expect(reply).toMatchObject({ outcome: "completed", outputTokens: 4, cachedTokens: 8, chunksMs: [reply.endMs] });
});

test("with no usage, chunks are counted, and the record says so", async () => {
  const counts = { outputTokens: 2, tokenSource: "chunks", inputTokens: 1, inputSource: "workload" };
  expect(await replyTo(delta({ content: "a" }) + delta({ content: "b" }, "stop"))).toMatchObject(counts);
  expect(await replyTo(delta(one) + delta(two, "length"))).toMatchObject({ outputTokens: 4, tokenSource: "limit" });
});

const three = delta(one).repeat(3);

test.each([
  ["an error event", 200, three + event({ error: { message: "Out of memory" } }) + DONE, "server", "Out of memory"],
  ["a flat error", 200, three + event({ object: "error", message: "Gone" }), "server", "Gone"],
  ["an event named error", 200, `${three}event: error\ndata: {"message":"Gone"}\n\n`, "server", "Gone"],
  ["llama.cpp's old error line", 200, `${three}error: {"message":"Gone"}\n\n`, "server", "Gone"],
  ["an error with no framing", 200, `${three}{"error":"Gone"}\n`, "server", "Gone"],
  ["an error after the finish", 200, delta(one, "stop") + event({ error: "Gone" }), "server", "Gone"],
  ["an aborted request", 200, three + delta({}, "abort") + DONE, "server", 'finish_reason "abort"'],
  ["an error as the whole body", 200, '{"error":{"message":"Gone"}}', "server", "Gone"],
  ["an empty body", 200, "", "empty", "no generated text"],
  ["a role and nothing more", 200, delta({ role: "assistant" }, "stop") + DONE, "empty", "no generated text"],
  ["Ollama's lost error", 200, three + delta({ content: "" }), "lost-final", "ended after 3 chunks"],
  ["a web page", 200, "<html>Welcome</html>", "malformed", "<html>Welcome"],
  ["a broken event", 200, three + event('{"choices":[') + DONE, "malformed", "Not JSON"],
  ["TGI's error status", 422, '{"error":"Too long","error_type":"validation"}', "http-422", "Too long"],
  ["FastAPI's error status", 400, '{"detail":"Too long"}', "http-400", "Too long"],
  ["an error status with no body", 503, "", "http-503", "Service Unavailable"],
])("%s fails the request", async (_, status, body, cause, words) => {
  expect((await replyTo(body, status)).error).toEqual({ cause, message: expect.stringContaining(words) });
});

test("the first chunk is the first text, not the role, however late it is parsed", async () => {
  const wroteMs = [];
  const { url } = await scriptedServer(async (response) => {
    for (const said of [{ role: "assistant", content: "" }, one, two]) {
      wroteMs.push(performance.now());
      response.write(delta(said));
      await setTimeout(20);
      await setImmediate();
    }
    wroteMs.push(performance.now());
    response.end(DONE);
  });
  const { chunksMs } = await (await chatWith(url))();
  expect(chunksMs.map((ms) => wroteMs.findLastIndex((wrote) => wrote <= ms))).toEqual([1, 2]);
});

test("framing and cuts at any byte leave the result as it is", async () => {
  let pieces = [];
  const { url } = await scriptedServer(async (response) => {
    for (const bytes of pieces) {
      await new Promise((resolve) => response.write(bytes, resolve));
      await setImmediate();
    }
    response.end();
  });
  const send = await chatWith(url);
  const plain = delta({ content: "é🙂" }) + delta(two, "length") + usageEvent + DONE;
  const cuts = fc.oneof(fc.array(fc.nat(400)), fc.constant([...Array(400).keys()]));
  await fc.assert(
    fc.asyncProperty(fc.boolean(), fc.boolean(), fc.boolean(), cuts, async (crlf, comments, noSpace, at) => {
      let text = comments ? plain.replaceAll("data:", ": ping\n\n:\nid: 1\ndata:") : plain;
      if (noSpace) text = text.replaceAll("data: ", "data:");
      const bytes = Buffer.from(crlf ? text.replaceAll("\n", "\r\n") : text);
      pieces = cutAt(bytes, at);
      const { chunksMs, ...reply } = await send();
      expect(reply).toMatchObject({ outcome: "completed", text: "é🙂三四", outputTokens: 4, finishReason: "length" });
      expect(chunksMs).toHaveLength(2);
    }),
    { seed: 5, numRuns: 40 },
  );
});

test("events that look alike are read as parsing each would read them", async () => {
  let events = [];
  const send = await chatWith((await scriptedServer((response) => response.end(events.join("") + DONE))).url);
  const text = fc.oneof(fc.constantFrom("a", "", "content", "x", '"', "\\", 'a","id":"b', "\n", "三"), fc.string());
  const said = fc.oneof(
    text.map((content) => ({ content })),
    text.map((content) => ({ id: content, content: "x" })),
    fc.tuple(text, text).map(([reasoning, content]) => ({ reasoning, content })),
  );
  await fc.assert(
    fc.asyncProperty(fc.array(said, { minLength: 20, maxLength: 40 }), async (all) => {
      events = [delta({ content: "a" }), ...all.map((each) => delta(each))];
      const texts = ["a", ...all.map(({ reasoning = "", content }) => reasoning + content)];
      const reply = await send(undefined, { ...REQUEST, outputTokens: 1 });
      expect([reply.evidence.text, reply.chunksMs.length]).toEqual([texts.join(""), texts.filter(Boolean).length]);
      expect(reply.text).toBe(`a${all.map(({ content }) => content).join("")}`);
    }),
    { seed: 5, numRuns: 100 },
  );
});

test("a request carries the settings and headers, and extra fields win", async () => {
  const { url, requests } = await scriptedServer((response) => response.end(GOOD_STREAM));
  const extraBody = { min_p: 0.1, top_p: 0.5, stream_options: null };
  const generation = { temperature: 0, topP: 0.9, stop: ["\n"], stopTokenIds: [2], extraBody };
  await (await chatWith(url, { generation, endpoint: { headers: { "x-team": "blue" } } }))();
  expect(requests[0].headers).toMatchObject({ "x-team": "blue", "content-type": "application/json" });
  expect(requests[0].body).toEqual({
    model: "m",
    messages: [{ role: "user", content: "Hi" }],
    max_tokens: 4,
    stream: true,
    ignore_eos: true,
    temperature: 0,
    top_p: 0.5,
    min_p: 0.1,
    stop: ["\n"],
    stop_token_ids: [2],
  });
});
