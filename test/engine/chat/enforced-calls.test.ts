import { expect, onTestFinished, test } from "vitest";
import { pipeline } from "../../../src/index.ts";
import { tinyModel } from "../../support/tiny-model.ts";
import { tinyEngine } from "../tiny-engine.ts";
import { defineTool, HERMES_TEMPLATE, summarize, writeTokenizer } from "./support.ts";

const messages = [{ role: "user", content: "Hi" }];
const tools = [defineTool("pick", { side: { enum: ["left", "right"] } }), defineTool("ping", {})];

test("the engine enforces a named call, and names the field that it cannot enforce", async () => {
  const tokenizer = writeTokenizer({ chat_template: HERMES_TEMPLATE }, ["<think>", "</think>"]);
  const pipe = await pipeline(tinyModel("qwen2"), { threads: 1, tokenizer });
  onTestFinished(() => pipe.close());
  const toolChoice = { type: "function", function: { name: "pick" } } as const;
  const thinking = { reasoningEffort: "low", logitBias: { 499: 4 }, temperature: 1, seed: 1, maxTokens: 400 } as const;
  const odd = { type: "array", uniqueItems: true };
  const results = await pipe.generate(
    [
      { tools, toolChoice },
      { responseFormat: { type: "choice", choices: ["yes"] } as const },
      { tools: [defineTool("odd", { odd })], toolChoice: "required" as const },
      { tools, responseFormat: { type: "json_schema", json_schema: { schema: odd } } as const },
      { tools, toolChoice, continueFinalMessage: true },
    ].map((settings) => ({ messages, ...settings })),
    thinking,
  );
  const call = { function: { name: "pick", arguments: expect.stringMatching(/^\{"side":"(left|right)"\}$/) } };
  expect(results).toMatchObject([
    { text: "", reasoning: expect.any(String), toolCalls: [call], finishReason: "tool_calls" },
    { text: "yes", reasoning: expect.any(String), finishReason: "stop" },
    { error: expect.stringMatching(/^tools is refused.*uniqueItems/) },
    { error: expect.stringMatching(/^responseFormat is refused.*uniqueItems/) },
    { error: expect.stringMatching(/^continueFinalMessage cannot go with/) },
  ]);
});

test("a model with no format of its own makes a required call", async () => {
  const { engine, close } = await tinyEngine();
  onTestFinished(close);
  const settings = { tools, toolChoice: "required", parallelToolCalls: false, temperature: 1, seed: 1, n: 8 } as const;
  const [{ choices = [] }] = await engine.generate({ messages }, settings);
  const call = expect.toBeOneOf([["ping", {}], ...["left", "right"].map((side) => ["pick", { side }])]);
  expect(choices.map(summarize)).toEqual(Array(8).fill({ text: "", reasoning: "", calls: [call] }));
});
