import fc from "fast-check";
import { afterAll, expect, test, vi } from "vitest";
import { OutputCollector } from "../../src/engine/output-processor.ts";
import { CHARACTERS_PER_TURN, jsonPieces, LazyArray } from "../../src/server/http/json-response.ts";
import { tinyPrompt } from "../engine/tiny-engine.ts";
import { CHAT, COMPLETIONS, readEvents, tinyServer, user } from "./support.ts";

const server = await tinyServer();
afterAll(server.close);

const serialize = (value: unknown) => [...jsonPieces(value)].join("");

test("the pieces of any value join to what JSON.stringify gives", () => {
  const property = fc.property(fc.jsonValue(), fc.nat(300), (value, length) => {
    const items = Array.from({ length }, (_, index) => (index % 50 ? index / 3 : value));
    const plain = { absent: undefined, value, items, numbers: [1, Number.NaN, ...items], holes: [undefined] };
    expect(serialize(plain)).toBe(JSON.stringify(plain));
    expect(serialize({ ...plain, value: () => value, items: new LazyArray(items) })).toBe(JSON.stringify(plain));
  });
  fc.assert(property, { seed: 1 });
});

/** Runs `action`, and gives the most characters that `JSON.stringify` made in one turn of the event loop. */
async function mostSerializedInOneTurn(action: () => Promise<unknown>): Promise<number> {
  const { stringify } = JSON;
  let [characters, most] = [0, 0];
  const spy = vi.spyOn(JSON, "stringify").mockImplementation((...args) => {
    if (characters === 0) setImmediate(() => (characters = 0));
    const text = stringify(...args);
    characters += text.length;
    most = Math.max(most, characters);
    return text;
  });
  await action().finally(() => spy.mockRestore());
  return most;
}

const LONG = { max_tokens: 200, n: 16, ignore_eos: true };
const CHAT_LOGPROBS = { ...LONG, messages: user("Hi"), logprobs: true, top_logprobs: 20 };
const PROMPT_IDS = { prompt: tinyPrompt(1, 3000), n: 128, max_tokens: 1, return_token_ids: true };

test.each([
  ["a completion's log-probabilities", COMPLETIONS, { ...LONG, prompt: "Hi", logprobs: 20 }],
  ["a chat's log-probabilities", CHAT, CHAT_LOGPROBS],
  ["streamed beams, which all end at once,", CHAT, { ...CHAT_LOGPROBS, use_beam_search: true, stream: true }],
  ["prompts' token ids", COMPLETIONS, PROMPT_IDS],
  ["tokens' names", "/tokenize", { prompt: "1 2 ".repeat(45_000), return_token_strs: true }],
])("%s are serialized over many turns of the event loop", async (_, path, request) => {
  const body = JSON.stringify(request);
  let text = "";
  const most = await mostSerializedInOneTurn(async () => {
    text = await (await fetch(server.url + path, { method: "POST", body })).text();
  });
  expect(text.length).toBeGreaterThan(9 * CHARACTERS_PER_TURN);
  expect(most).toBeLessThan(4 * CHARACTERS_PER_TURN);
  for (const json of text
    .replaceAll(/^data: (\[DONE\])?/gm, "")
    .split("\n\n")
    .filter(Boolean))
    JSON.parse(json);
});

test.each([
  [CHAT, { messages: user("Hi") }],
  [COMPLETIONS, { prompt: "Hi", stream_options: { include_usage: true } }],
])("a text chunk of %s is the same from the fast path as from the general one", async (path, prompt) => {
  const read = async (extra: object) => {
    const body = { ...prompt, ...extra, stream: true, seed: 1, max_tokens: 15, ignore_eos: true };
    return readEvents(await server.post(path, body, { headers: { "x-request-id": "same" } }));
  };
  const strip = (events) => JSON.stringify(events, (key, value) => (/token_ids|created/.test(key) ? undefined : value));
  expect(strip(await read({}))).toBe(strip(await read({ return_token_ids: true })));
});

test("unread tokens stay separate updates up to a limit, and the finish joins the last token", () => {
  const output = new OutputCollector(2);
  const put = (...tokenIds: number[]) => {
    for (const id of tokenIds) output.put(0, { text: `${id}`, tokenIds: [id] });
  };
  put(1, 2, 3, 4, 5);
  expect(output.take().map(({ text }) => text)).toEqual(["1", "2", "345"]);
  put(6, 7);
  output.put(0, { text: "", tokenIds: [], result: { finishReason: "stop" } });
  expect(output.take()).toMatchObject([{ tokenIds: [6] }, { tokenIds: [7], result: { finishReason: "stop" } }]);
});
