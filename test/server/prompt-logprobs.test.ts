import { afterAll, expect, test } from "vitest";
import { CHAT, COMPLETIONS, tinyServer, user } from "./support.ts";

const server = await tinyServer();
afterAll(() => server.close());

const post = async (path, body) => (await server.post(path, { temperature: 0, ignore_eos: true, ...body })).json();
const PROMPT = "Héllo there, world";

test("echo with logprobs scores the prompt and then the answer, at offsets into the echoed text", async () => {
  const [expected] = await server.engine.generate(PROMPT, {
    promptLogprobs: 2,
    logprobs: 2,
    maxTokens: 3,
    ignoreEos: true,
  });
  const { choices, usage } = await post(COMPLETIONS, { prompt: PROMPT, echo: true, logprobs: 2, max_tokens: 3, n: 2 });
  expect(choices[1]).toEqual({ ...choices[0], index: 1 });
  const { tokens, token_logprobs, top_logprobs, text_offset } = choices[0].logprobs;
  expect(choices[0].text).toBe(PROMPT + expected.text);
  expect(token_logprobs).toEqual([
    null,
    ...[...expected.promptLogprobs, ...expected.logprobs].map(({ logprob }) => logprob),
  ]);
  expect(top_logprobs.map((top, at) => top?.[tokens[at]] ?? null)).toEqual(token_logprobs);
  expect([text_offset[0], text_offset[1], text_offset[usage.prompt_tokens]]).toEqual([0, 0, PROMPT.length]);
  for (let at = 1; at < usage.prompt_tokens; at++) {
    if (!tokens[at].startsWith("bytes:")) expect(PROMPT.startsWith(tokens[at], text_offset[at]), tokens[at]).toBe(true);
  }
});

test.each([0, 3])("with max_tokens %i, a stream's chunks join to the full response", async (max_tokens) => {
  const body = { prompt: [[1, 2, 3, 4], [5]], echo: true, logprobs: 1, max_tokens, temperature: 0, ignore_eos: true };
  const { choices, usage } = await post(COMPLETIONS, body);
  expect(usage).toMatchObject({ prompt_tokens: 5, completion_tokens: 2 * max_tokens });
  const events = (await (await server.post(COMPLETIONS, { ...body, stream: true })).text()).match(/(?<=^data: )\{.*/gm);
  for (const { index, text, logprobs, finish_reason } of choices) {
    const chunks = events.flatMap((event) => JSON.parse(event).choices).filter((chunk) => chunk.index === index);
    expect(logprobs.tokens).toHaveLength(body.prompt[index].length + max_tokens);
    expect([finish_reason, chunks.at(-1).finish_reason]).toEqual(["length", "length"]);
    expect(chunks.map((chunk) => chunk.text).join("")).toBe(text);
    for (const [key, values] of Object.entries(logprobs))
      expect(chunks.flatMap((chunk) => chunk.logprobs[key])).toEqual(values);
  }
});

test("echo with max_tokens 0 and no logprobs gives the prompt alone", async () => {
  const { choices } = await post(COMPLETIONS, { prompt: PROMPT, echo: true, max_tokens: 0 });
  expect(choices).toEqual([{ index: 0, text: PROMPT, logprobs: null, finish_reason: "length" }]);
});

test("prompt_logprobs has vLLM's shape, on the choice of a completion and on the body of a chat", async () => {
  const completion = (await post(COMPLETIONS, { prompt: PROMPT, prompt_logprobs: 2, max_tokens: 1 })).choices[0];
  const chat = await post(CHAT, { messages: user(PROMPT), prompt_logprobs: 2, max_tokens: 0 });
  const results = await server.engine.generate([PROMPT, { messages: user(PROMPT) }], {
    promptLogprobs: 2,
    maxTokens: 0,
  });
  for (const [at, { prompt_logprobs }] of [completion, chat].entries()) {
    const [first, ...scores] = prompt_logprobs;
    expect([first, scores.length]).toEqual([null, results[at].promptTokens - 1]);
    for (const [position, { tokenId, logprob, top }] of results[at].promptLogprobs.entries()) {
      expect(scores[position]).toMatchObject({ [top[0].tokenId]: { rank: 1 }, [top[1].tokenId]: { rank: 2 } });
      expect(scores[position][tokenId]).toMatchObject({ logprob, decoded_token: expect.any(String) });
    }
  }
});
