import { describe, expect, test, vi } from "vitest";
import type { Mock, MockOptions } from "../../src/mock/mock.ts";
import { MOCK_DEFAULTS, pickFault } from "../../src/mock/settings.ts";
import { TimerQueue } from "../../src/mock/timer-queue.ts";
import { seededRandom } from "../../src/random.ts";
import { Shell } from "../cli/support.ts";
import { mockServer } from "./support.ts";

const CHAT = {
  messages: [{ role: "user", content: [{ type: "text", text: "one two three" }] }],
  max_tokens: 5,
  stream: true,
  stream_options: { include_usage: true },
};

const quick = (options: MockOptions = {}) => mockServer({ ttftMs: 1, gapMs: 1, ...options });

function post({ url }: Pick<Mock, "url">, fields = {}, route = "chat/completions", init: RequestInit = {}) {
  return fetch(`${url}/v1/${route}`, { method: "POST", body: JSON.stringify({ ...CHAT, ...fields }), ...init });
}

function eventsIn(body: string) {
  return [...body.matchAll(/^data: ?(.*)$/gm)].map(([, data = ""]) => (data === "[DONE]" ? data : JSON.parse(data)));
}

async function events(mock: Mock, fields = {}, route?: string) {
  return eventsIn(await (await post(mock, fields, route)).text());
}

/** The time from the call until the whole answer was read. */
async function elapsed(mock: Mock, startMs = performance.now()) {
  await events(mock);
  return performance.now() - startMs;
}

describe("answers", () => {
  test("a chat stream has the tokens asked for, a finish, the usage and [DONE]", async () => {
    const all = await events(await quick({ tokensPerChunk: 2 }));
    expect(all).toMatchObject([
      { object: "chat.completion.chunk", choices: [{ delta: { role: "assistant", content: " the the" } }] },
      { choices: [{ delta: { content: " the the" }, finish_reason: null }] },
      { choices: [{ delta: { content: " the" }, finish_reason: "length" }] },
      { choices: [], usage: { prompt_tokens: 3, completion_tokens: 5, total_tokens: 8 } },
      "[DONE]",
    ]);
  });

  test("completions take token ids, and need not stream", async () => {
    const reply = await post(await quick({ tokens: 2 }), { prompt: [7, 8, 9, 10], stream: false }, "completions");
    expect(await reply.json()).toMatchObject({
      object: "text_completion",
      choices: [{ text: " the the", finish_reason: "length" }],
      usage: { prompt_tokens: 4, completion_tokens: 2 },
    });
  });

  test("a role-only event, reasoning, and usage on the finish", async () => {
    const all = await events(await quick({ roleEventMs: 0, reasoning: true, usage: "finish" }), { max_tokens: 1 });
    expect(all).toMatchObject([
      { choices: [{ delta: { role: "assistant", content: "" } }] },
      { choices: [{ delta: { reasoning_content: " the" } }], usage: { completion_tokens: 1 } },
      "[DONE]",
    ]);
  });

  test("odd framing carries the same events", async () => {
    const odd = await quick({ framing: ["crlf", "comments", "no-space", "split"], tokenText: "é" });
    const body = await (await post(odd)).text();
    expect(body).toMatch(/^: ping\r\n\r\n:.*\r\ndata:\{/);
    const choices = (all: { choices?: unknown }[]) => all.map((event) => event.choices);
    expect(choices(eventsIn(body))).toEqual(choices(await events(await quick({ tokenText: "é" }))));
  });

  test("the prefix cache reports whole blocks seen before", async () => {
    const mock = await quick({ prefixCache: true });
    const words = Array.from({ length: 40 }, (_, index) => index);
    const cached = async (prompt: number[]) =>
      (await events(mock, { prompt }, "completions")).at(-2).usage.prompt_tokens_details.cached_tokens;
    expect([await cached(words), await cached(words), await cached(words.with(20, -1))]).toEqual([0, 32, 16]);
    expect(await (await fetch(`${mock.url}/metrics`)).text()).toMatch(/^vllm:prefix_cache_hits_total\S+ 48$/m);
  });

  test("the prefix cache tells tools and large images apart", async () => {
    const mock = await quick({ prefixCache: true });
    const cached = async (tool: string, image: string) => {
      const url = `data:image/png;base64,${"A".repeat(300_000)}${image}`;
      const content = [
        { type: "image_url", image_url: { url } },
        { type: "text", text: "word ".repeat(20) },
      ];
      const all = await events(mock, { tools: [{ name: tool }], messages: [{ role: "user", content }] });
      return all.at(-2).usage.prompt_tokens_details.cached_tokens;
    };
    expect([await cached("a", "x"), await cached("a", "x"), await cached("b", "x"), await cached("a", "y")]).toEqual([
      0, 16, 0, 0,
    ]);
  });

  test("large bodies that arrive together, in reused memory, are each read whole", async () => {
    const bodies = [];
    const mock = await quick({ onRequest: ({ body }) => bodies.push(JSON.parse(body).prompt) });
    const prompts = [..."abcdefgh"].map((letter, at) => `${letter} `.repeat(200_000 - 20_000 * at));
    for (const round of [prompts.slice(0, 4), prompts.slice(4)])
      await Promise.all(round.map((prompt) => events(mock, { prompt }, "completions")));
    expect(bodies.sort().map((body) => prompts.indexOf(body))).toEqual([...prompts.keys()]);
  });

  test("a second Responses stream is numbered in order too", async () => {
    const mock = await quick({ reasoning: 3 });
    const ask = (max_output_tokens: number) => events(mock, { input: "Hi", max_output_tokens }, "responses");
    await ask(6);
    const numbers = (await ask(9)).map((event) => event.sequence_number);
    expect(numbers).toEqual([...Array(22).keys()]);
  });

  test("requests past the rate limit get 429 and Retry-After", async () => {
    const mock = await quick({ rateLimit: 2 });
    const replies = await Promise.all([post(mock), post(mock), post(mock)]);
    const answers = replies.map(({ status, headers }) => `${status} ${headers.get("retry-after")}`);
    expect(answers.sort()).toEqual(["200 null", "200 null", "429 1"]);
  });

  test("speculation counts a draft for each chunk", async () => {
    const mock = await quick({ draftTokens: 4, tokensPerChunk: 3 });
    await events(mock);
    const page = await (await fetch(`${mock.url}/metrics`)).text();
    const counts = [...page.matchAll(/^vllm:spec_decode_num_(\w+)_total\S+ (\d+)$/gm)].map((found) =>
      found.slice(1).join(" "),
    );
    expect(counts).toEqual(["drafts 2", "draft_tokens 8", "accepted_tokens 3"]);
  });

  test.each([
    [{ model: "other" }, 404, "does not exist"],
    [{ max_tokens: 0 }, 400, "max_tokens"],
    [{ messages: null }, 400, "no `messages`"],
  ])("%j is refused", async (fields, status, words) => {
    const reply = await post(await quick(), fields);
    expect([reply.status, await reply.text()]).toEqual([status, expect.stringContaining(words)]);
  });

  test("a key is required once set, and a long prompt is read whole", async () => {
    const mock = await quick({ apiKey: "k" });
    expect((await post(mock)).status).toBe(401);
    const fields = { prompt: "a ".repeat(500_000), stream: false };
    const reply = await post(mock, fields, "completions", { headers: { authorization: "Bearer k" } });
    expect(await reply.json()).toMatchObject({ usage: { prompt_tokens: 500_000 } });
  });
});

describe("faults", () => {
  test("they strike the requests named", () => {
    const settings = { ...MOCK_DEFAULTS, fault: "short", faultAfter: 2, faultEvery: 3, faultCount: 2 } as const;
    expect([...Array(20).keys()].filter((ordinal) => pickFault(settings, ordinal))).toEqual([4, 7]);
  });

  test("bodies that end wrongly", async () => {
    const token = { choices: [{ finish_reason: null }] };
    const under = async (fault: MockOptions["fault"]) => events(await quick({ fault }));
    expect(await under("error-event")).toMatchObject([token, token, token, { error: { code: 500 } }, "[DONE]"]);
    expect(await under("empty-body")).toEqual([]);
    expect(await under("no-finish")).toMatchObject(Array(5).fill(token));
    expect((await under("short")).at(-2).usage.completion_tokens).toBe(3);
    await expect(under("disconnect")).rejects.toThrow("terminated");
    expect((await post(await quick({ fault: "http-error", status: 429 }))).status).toBe(429);
  });

  test("a buffered answer is one write", async () => {
    const mock = await quick({ fault: "buffer" });
    expect(await events(mock)).toHaveLength(7);
    expect(mock.stats()).toMatchObject({ generatedTokens: 5, lateness: { writes: 1 } });
  });

  test("an answer of one chunk pauses too", async () => {
    const mock = await quick({ fault: "pause", holdMs: 1, tokensPerChunk: 1000 });
    await elapsed(mock);
    expect(mock.stats().preemptions).toBe(1);
  });

  test("a pause delays its stream, and a stall every stream", async () => {
    const paused = await quick({ fault: "pause", holdMs: 80 });
    expect(await elapsed(paused)).toBeGreaterThan(80);
    expect(paused.stats().preemptions).toBe(1);
    const stalled = await quick({ fault: "stall", faultCount: 1, holdMs: 80, slots: 1 });
    const startMs = performance.now();
    expect(Math.min(...(await Promise.all([elapsed(stalled, startMs), elapsed(stalled, startMs)])))).toBeGreaterThan(
      80,
    );
  });
});

describe("timing", () => {
  test("one slot serves requests in turn", async () => {
    const mock = await quick({ slots: 1, ttftMs: 20, gapMs: 5 });
    const startMs = performance.now();
    const times = await Promise.all([1, 2, 3].map(() => elapsed(mock, startMs)));
    for (const [place, ms] of times.sort((a, b) => a - b).entries()) expect(ms).toBeGreaterThan(40 * (place + 1));
    expect(mock.stats()).toMatchObject({ requests: 3, running: 0, waiting: 0, lateness: { writes: 15 } });
  });

  test("a client that leaves frees its slot or its place in the queue", async () => {
    const mock = await quick({ slots: 1, ttftMs: 600_000 });
    const leave = new AbortController();
    const replies = Promise.allSettled([1, 2, 3].map(() => post(mock, {}, undefined, { signal: leave.signal })));
    await vi.waitFor(() => expect(mock.stats()).toMatchObject({ running: 1, waiting: 2 }), 30_000);
    leave.abort();
    await replies;
    await vi.waitFor(() => expect(mock.stats()).toMatchObject({ running: 0, waiting: 0 }), 30_000);
  });

  test("the timers runs tasks in order, and none early", async () => {
    const timers = new TimerQueue();
    const random = seededRandom(1);
    const startMs = timers.now();
    const dues = Array.from({ length: 300 }, () => startMs + 20 * random());
    const ran: [dueMs: number, atMs: number][] = [];
    for (const dueMs of dues) timers.add({ dueMs, run: () => ran.push([dueMs, timers.now()]) });
    await vi.waitFor(() => expect(ran).toHaveLength(300), 30_000);
    expect(ran.map(([dueMs]) => dueMs)).toEqual(dues.sort((a, b) => a - b));
    expect(ran.filter(([dueMs, atMs]) => atMs < dueMs)).toEqual([]);
  });

  test("a first token that is due waits for no parsing, and parsing for no later token", async () => {
    const timers = new TimerQueue();
    const ran = [];
    for (const [dueMs, kind] of [undefined, "parse", "first-token"].entries())
      timers.add({ dueMs, kind, run: () => ran.push(kind) });
    await vi.waitFor(() => expect(ran).toEqual(["first-token", "parse", undefined]), 30_000);
  });
});

describe("the command", () => {
  test("prints its address, serves, and says how late it ran", async () => {
    const { child, ended } = new Shell().start(["mock", "--port", "0", "--ttft", "1", "--gap", "0", "--tokens", "2"]);
    const url = await new Promise<string>((resolve) => child.stdout.once("data", (line) => resolve(line.trim())));
    expect(eventsIn(await (await post({ url })).text())).toHaveLength(4);
    child.kill("SIGINT");
    expect(await ended).toMatchObject({ status: 0, stderr: expect.stringContaining("Its 2 writes ran late by") });
  });

  test("refuses a flag that would do nothing, and a port in use", async () => {
    const shell = new Shell();
    expect(await shell.run("mock", "--hold", "5")).toMatchObject({
      status: 2,
      stderr: expect.stringContaining("--hold needs --fault pause"),
    });
    const taken = await shell.run("mock", "--port", new URL((await quick()).url).port);
    expect(taken).toMatchObject({ status: 2, stderr: expect.stringContaining("Choose another --host or --port") });
  });
});
