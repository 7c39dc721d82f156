import { afterAll, describe, expect, test } from "vitest";
import { grpcClient, inferRequest, isFinal, readOutputs, readToEnd } from "./grpc-support.ts";
import { CHAT, COMPLETIONS, readEvents, scrapeMetrics, tinyServer, user } from "./support.ts";

const PROMPT = "The quick brown fox";
const server = await tinyServer({ grpcPort: 0 }, { maxBatchSize: 8 });
afterAll(server.close);

const expected = async (settings, prompt = PROMPT) =>
  (await server.pipe.generate(prompt, { maxTokens: 10, logprobs: 0, ...settings }))[0];
const readTexts = ({ choices }) => choices.map(({ text }) => text);

// An end token that is likely enough for the length penalty to matter.
const ENDING = { logitBias: { [server.engine.tokenizer.eosTokenId]: 5 }, minTokens: 2 };

describe("OpenAI's routes", () => {
  const ask = async (fields, route = COMPLETIONS) =>
    (await server.post(route, { prompt: PROMPT, max_tokens: 10, ...fields })).json();

  test("use_beam_search gives n beams, ranked by length_penalty, or the best n of best_of", async () => {
    const search = { use_beam_search: true, logit_bias: ENDING.logitBias, min_tokens: 2 };
    const [short, long] = [await ask({ ...search, n: 3, length_penalty: 0 }), await ask({ ...search, n: 3 })];
    expect(readTexts(short)).toEqual(readTexts(await expected({ ...ENDING, beamWidth: 3, n: 3, lengthPenalty: 0 })));
    expect(readTexts(long)).toEqual(readTexts(await expected({ ...ENDING, beamWidth: 3, n: 3 })));
    expect(readTexts(long)).not.toEqual(readTexts(short));
    expect(readTexts(await ask({ ...search, best_of: 3 }))).toEqual(readTexts(long).slice(0, 1));
    expect(await scrapeMetrics(server.url)).toMatchObject({
      "vllm:num_requests_running": 0,
      "vllm:num_requests_waiting": 0,
    });
  });

  test("a streamed chat gives each beam its text and one finish", async () => {
    const body = { messages: user(PROMPT), max_tokens: 10, use_beam_search: true, n: 2, stream: true };
    const deltas = (await readEvents(await server.post(CHAT, body))).flatMap(({ choices = [] }) => choices);
    const { choices } = await expected({ beamWidth: 2, n: 2 }, { messages: user(PROMPT) });
    for (const [choice, { text, finishReason }] of choices.entries()) {
      const own = deltas.filter(({ index }) => index === choice);
      expect(own.map(({ delta }) => delta.content).join("")).toBe(text);
      expect(own.flatMap(({ finish_reason }) => finish_reason ?? [])).toEqual([finishReason]);
    }
  });

  test("bad_words bans a word of several tokens", async () => {
    const [z, q] = await server.engine.tokenizer.encode("zq", { addSpecialTokens: false });
    const urged = { logit_bias: { [z]: 100, [q]: 50 }, temperature: 0, max_tokens: 4 };
    expect(readTexts(await ask(urged))).toEqual(["zzzz"]);
    expect(readTexts(await ask({ ...urged, bad_words: ["zz"] }))).toEqual(["zqzq"]);
  });

  test.each([
    [{ use_beam_search: true, n: 3, best_of: 2 }, "n is 3, but best_of is 2"],
    [
      { use_beam_search: true, n: 9 },
      "9 beams do not fit a step of 8 sequences. Use fewer, or raise the server's --max",
    ],
    [{ use_beam_search: true, n: 2, length_penalty: 11 }, "length_penalty must be a number from -10 to 10"],
    [{ length_penalty: 2 }, "length_penalty is not supported: this server ranks choices only under use_beam_search"],
    [{ bad_words: [""] }, "bad_words must be"],
    [{ bad_words: Array(1025).fill("a") }, "bad_words has 1025 words"],
  ])("bad case %$ is refused by name", async (fields, words) => {
    expect((await ask(fields)).error).toMatchObject({ code: 400, message: expect.stringContaining(words) });
  });
});

describe("Triton's inputs", () => {
  const BASE = { text_input: PROMPT, max_tokens: 10, exclude_input_in_output: true };
  const generate = async (values) => (await server.post("/v2/models/ensemble/generate", { ...BASE, ...values })).json();
  const table = [1, 2].map((row) => Array.from({ length: 64 }, (_, column) => Math.sin(row * column)));

  test.each([false, true])("with stream %s, a prompt's beams come in one response", async (stream) => {
    const { choices } = await expected({ beamWidth: 3, n: 3, lengthPenalty: 0 });
    const call = grpcClient(server).tritonStream();
    call.end(inferRequest({ ...BASE, beam_width: 3, return_log_probs: true, stream }));
    const { messages } = await readToEnd(call);
    expect(messages.map(isFinal)).toEqual([true]);
    const [{ infer_response: response }] = messages;
    expect(response.outputs.map(({ shape }) => shape)).toEqual([[3], [1, 3], [1, 3, 10]]);
    expect(readOutputs(response)).toMatchObject({
      text_output: readTexts({ choices }),
      cum_log_probs: choices.map(({ score }) => expect.closeTo(score, 3)),
    });
  });

  test("num_return_sequences takes the best beams", async () => {
    const { text_output } = await generate({ beam_width: 4, num_return_sequences: 2, length_penalty: 1, top_k: 1 });
    expect(text_output).toEqual(readTexts(await expected({ beamWidth: 4, n: 2 })));
  });

  test("bad_words bans a word of several tokens", async () => {
    const urged = { embedding_bias_words: ["z", "q"], embedding_bias_weights: [100, 50], max_tokens: 4 };
    expect((await generate({ ...urged, bad_words: ["zz", ""] })).text_output).toBe("zqzq");
  });

  test("prompt_embedding_table goes before the text, as rows or as a flat list", async () => {
    const { text, logprobs } = await expected({ promptEmbeddingTable: table });
    for (const prompt_embedding_table of [table, table.flat()]) {
      expect(await generate({ prompt_embedding_table, prompt_vocab_size: 2, return_log_probs: true })).toMatchObject({
        text_output: text,
        output_log_probs: logprobs.map(({ logprob }) => logprob),
      });
    }
    expect(logprobs).not.toEqual((await expected({})).logprobs);
  });

  test.each([
    [{ beam_width: 0 }, "beam_width must be"],
    [{ beam_width: 2, num_return_sequences: 3 }, "num_return_sequences is 3, but beam_width is 2"],
    [{ beam_width: 2, temperature: 0.5 }, "temperature is 0.5, but"],
    [{ prompt_embedding_table: [table.flat()] }, "has rows of 128 values, but the model's hidden size is 64"],
    [{ prompt_embedding_table: [table[0].slice(1), [0, ...table[1]]] }, "has rows of different lengths"],
    [{ prompt_embedding_table: table, prompt_vocab_size: 3 }, "prompt_vocab_size is 3, but"],
    [{ prompt_embedding_table: [Array(64).fill(1e6)] }, "Row 0 of prompt_embedding_table has 1000000"],
  ])("bad case %$ is refused by name", async (values, words) => {
    expect((await generate(values)).error).toContain(words);
  });

  test("a table past the limit is refused unread", async () => {
    const request = inferRequest(BASE);
    request.inputs.push({ name: "prompt_embedding_table", datatype: "FP16", shape: [1, 2 ** 18, 64] });
    request.raw_input_contents.push(Buffer.alloc(0));
    await expect(grpcClient(server).ask("ModelInfer", request)).rejects.toThrow("the limit is 8388608");
  });
});
