// Special tokens and partial UTF-8 have no text. Each still gets a delta, so that a client can time it.
import { expect, onTestFinished, test } from "vitest";
import { grpcClient, inferRequest, miiRequest, readOutputs, readToEnd, scriptedGrpcServer } from "./grpc-support.ts";
import { CHAT, COMPLETIONS, readEvents, tinyServer, user } from "./support.ts";

const TOKENS = 5;
const EMPTY = Array(TOKENS).fill("");

test.each(["<|eot_id|>", "𠜎"])(
  "OpenAI's routes send a chunk for each repeat of the first token of %s",
  async (text) => {
    const server = await tinyServer();
    onTestFinished(server.close);
    const [id] = await server.engine.tokenizer.encode(text, { addSpecialTokens: false });
    const body = { stream: true, max_tokens: TOKENS, ignore_eos: true, logit_bias: { [id]: 100 } };
    const readChoices = async (path, prompt) =>
      (await readEvents(await server.post(path, { ...body, ...prompt }))).slice(0, -1).map(({ choices }) => choices[0]);

    const completion = await readChoices(COMPLETIONS, { prompt: "Hi" });
    expect(completion).toHaveLength(TOKENS);
    expect(completion[0].text).toBe("");
    // The first token is not hidden in the role's chunk.
    const chat = await readChoices(CHAT, { messages: user("Hi") });
    expect(chat.map(({ delta }) => delta)).toEqual([
      { role: "assistant", content: "" },
      ...completion.map(({ text }) => ({ content: text })),
    ]);
  },
);

test("Triton and MII send a message for each token that has no text", async () => {
  // The scripted engine has no tokenizer, so none of its tokens has text.
  const server = await scriptedGrpcServer();
  const client = grpcClient(server);
  const inputs = { text_input: "1", max_tokens: TOKENS, stream: true };
  const events = await readEvents(await server.post("/v2/models/ensemble/generate_stream", inputs));
  expect(events.map(({ text_output }) => text_output)).toEqual(EMPTY);

  const triton = await readToEnd(client.tritonStream().end(inferRequest(inputs)));
  expect(triton.messages.flatMap(({ infer_response }) => readOutputs(infer_response).text_output)).toEqual(EMPTY);

  const mii = await readToEnd(client.miiStream(miiRequest("1", { max_new_tokens: TOKENS, stream: true })));
  const replies = mii.messages.map(({ response: [reply] }) => [reply.response, reply.generated_tokens]);
  expect(replies).toEqual([1, 2, 3, 4, 5, 5].map((count) => ["", count]));
});
