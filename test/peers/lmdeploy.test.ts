import { expect, onTestFinished, test } from "vitest";
import { tinyServer, user } from "../server/support.ts";
import { askPeer } from "./run.ts";

const THREADS = 1000;
const QUESTION = "你是谁";

test("lmdeploy's APIClient, from 1,000 threads, gets every answer and one finish each", async () => {
  const server = await tinyServer({ apiKeys: ["key"] });
  onTestFinished(server.close);
  const { chats, completion, rawChat, encoded } = await askPeer("lmdeploy", server.url, String(THREADS));

  const clientDefaults = { temperature: 0.7, topK: 40 };
  const prompts = Array.from({ length: THREADS }, (_, seed) => ({ messages: user(QUESTION), seed }));
  const expected = await server.pipe.generate(prompts, { ...clientDefaults, maxTokens: 24 });
  expect(chats).toEqual(expected.map(({ text, finishReason }) => ({ text, finishes: [finishReason] })));

  const [{ text }] = await server.pipe.generate(QUESTION, { maxTokens: 5, ignoreEos: true });
  expect([completion.choices[0].text, rawChat.choices[0].message.content]).toEqual([text, text]);
  const ids = [...(await server.engine.tokenizer.encode(QUESTION))];
  expect(encoded).toEqual([ids, ids.length]);
});
