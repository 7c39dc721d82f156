import { expect, onTestFinished, test } from "vitest";
import { prepareEngine } from "../../src/engine/loader.ts";
import { openModel } from "../../src/engine/models/open.ts";
import { startTestServer } from "../server/support.ts";
import { askPeer } from "./run.ts";

const MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";

const pickAnswer = (choices) => choices.findIndex(([logprob]) => choices.every(([other]) => logprob >= other));

test("lm-evaluation-harness gives the same answers through serve as through transformers", async () => {
  const prepared = await prepareEngine(MODEL, { backend: "cpu" });
  onTestFinished(prepared.close);
  const server = await startTestServer(await prepared.start());
  onTestFinished(server.close);
  const { served, local } = await askPeer("lm-eval", server.url, (await openModel(MODEL)).tokenizerFolder);

  expect(served.choices).toHaveLength(12);
  expect(served.choices.map(pickAnswer)).toEqual(local.choices.map(pickAnswer));
  expect(served.accuracy).toBe(local.accuracy);
  const expected = local.choices.flat();
  for (const [at, [logprob, isGreedy]] of served.choices.flat().entries()) {
    expect(Math.abs(logprob - expected[at][0])).toBeLessThan(0.02);
    expect(isGreedy).toBe(expected[at][1]);
  }
});
