import { expect, onTestFinished, test } from "vitest";
import type { Engine } from "../../src/engine/engine.ts";
import { prepareEngine } from "../../src/engine/loader.ts";
import { quote, recitingEngine } from "../engine/chat/support.ts";
import { startTestServer } from "../server/support.ts";
import { askPeer } from "./run.ts";

/** The openai SDK's streamed loop, and the OpenAI Agents SDK's, whole and streamed. Each ends in a Pydantic model. */
async function runLoops(engine: Engine, job: object) {
  const server = await startTestServer(engine);
  onTestFinished(() => server.close());
  return askPeer("agents", server.url, JSON.stringify(job));
}

test("tool-call loops run on a model that reasons and chooses to make two calls", async () => {
  const call = (city) => `<tool_call>\n{"name": "get_weather", "arguments": {"city": "${city}"}}\n</tool_call>`;
  const replies = await runLoops(await recitingEngine(), {
    question: quote(`<think>Two cities.</think>\n\n${call("Oslo")}\n${call("Lima")}`),
    forecast: quote('<think>Sleet is wet.</think>{"umbrella": true}'),
    toolChoices: ["auto", "auto"],
  });
  const outcome = { cities: ["Oslo", "Lima"], report: { umbrella: true } };
  expect(replies).toEqual({ sdk: outcome, agents: Array(2).fill({ ...outcome, thoughts: 2 }) });
});

test("the openai SDK's loop runs on the real SmolLM2, which has no format for calls", async () => {
  const prepared = await prepareEngine("HuggingFaceTB/SmolLM2-135M-Instruct", {});
  onTestFinished(() => prepared.close());
  const replies = await runLoops(await prepared.start(), {
    question: "Do I need an umbrella in Lima?",
    forecast: "Rain",
    toolChoices: ["required", "none"],
  });
  expect(replies.sdk).toEqual({ cities: expect.arrayContaining(["Lima"]), report: { umbrella: expect.any(Boolean) } });
});
