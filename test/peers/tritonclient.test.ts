import { once } from "node:events";
import { expect, onTestFinished, test } from "vitest";
import { Shell } from "../cli/support.ts";
import { tinyServer } from "../server/support.ts";
import { modelFixture, writeModel } from "../support/tiny-model.ts";
import { askPeer } from "./run.ts";

test("26 clients that stream over gRPC all have a first token before any finishes", async () => {
  const shell = new Shell();
  // The tiny model would finish an answer before Python had sent the next request.
  const { config, tokenizer } = modelFixture("llama3");
  const larger = { ...config, hidden_size: 512, intermediate_size: 1536, num_hidden_layers: 6 };
  writeModel(shell.folder, { config: larger, tokenizer, tensors: [] });
  const flags = ["--dummy-weights", "--threads", "1", "--port", "0", "--grpc-port", "0", "--api-keys", "secret"];
  const { child, ended } = shell.start(["serve", shell.folder, ...flags]);
  const [line] = await Promise.race([once(child.stdout, "data"), ended.then(({ stderr }) => expect.fail(stderr))]);

  const clients = await askPeer("tritonclient", "crowd", /grpc:\/\/([\d.:]+)/.exec(line)[1], "26", "200");
  expect(clients.map(({ tokens }) => tokens)).toEqual(Array(26).fill(200));
  expect(Math.max(...clients.map(({ first }) => first))).toBeLessThan(Math.min(...clients.map(({ last }) => last)));
  child.kill("SIGTERM");
  expect((await ended).status).toBe(0);
});

test.each([
  ["http", 0, ["401", "404", "400"]],
  ["grpc", 1, ["UNAUTHENTICATED", "NOT_FOUND", "INVALID_ARGUMENT"]],
])("tritonclient.%s gets the engine's answers, and reads each refusal", async (wire, port, codes) => {
  const server = await tinyServer({ grpcPort: 0, apiKeys: ["secret"] });
  onTestFinished(server.close);
  const prompts = ["The quick brown fox", "你是谁"];
  const expected = await server.pipe.generate(prompts, { maxTokens: 12, logprobs: 0 });

  expect(await askPeer("tritonclient", "calls", wire, new URL(server.urls[port]).host, ...prompts)).toEqual({
    ready: [true, true, true, false],
    server: "llmbench",
    input: "text_input",
    decoupled: true,
    logprobs: [[expected[0].logprobs.map(({ logprob }) => logprob)]],
    batches: Array(4).fill(expected.map(({ text }) => text)),
    keyless: expect.stringContaining(`${codes[0]}: This server needs an API key`),
    unknownModel: expect.stringContaining(`${codes[1]}: There is no model 'other'`),
    unsupported: expect.stringContaining(`${codes[2]}: lora_task_id is not supported`),
  });
});

test.each(["http", "grpc"])(
  "tritonclient.%s searches with every control at once, as the library does",
  async (wire) => {
    const server = await tinyServer({ grpcPort: 0, apiKeys: ["secret"] });
    onTestFinished(server.close);
    const prompts = ["The quick brown fox", "你是谁"];
    const [z, q] = await server.engine.tokenizer.encode("zq", { addSpecialTokens: false });
    // Exact in FP16, with a subnormal.
    const table = [3, 5].map((row) =>
      Array.from({ length: 64 }, (_, at) => (at ? (((row * at) % 33) - 16) / 32 : 2 ** -20)),
    );
    const results = await server.pipe.generate(prompts, {
      ...{ beamWidth: 3, n: 3, lengthPenalty: 0.5, repetitionPenalty: 1.25, promptEmbeddingTable: table, logprobs: 0 },
      ...{ badWords: [[z, z]], biasWords: { zq: 6 }, minTokens: 3, maxTokens: 10, endId: q },
    });
    const logprobs = results.map(({ choices }) =>
      choices.map((choice) => choice.logprobs.map(({ logprob }) => logprob)),
    );
    const longest = Math.max(...logprobs.flat().map(({ length }) => length));
    expect(results.flatMap(({ choices }) => choices.map(({ finishReason }) => finishReason))).toContain("stop");

    const { host } = new URL(server.urls[wire === "http" ? 0 : 1]);
    expect(await askPeer("tritonclient", "controls", wire, host, JSON.stringify(table), `${q}`, ...prompts)).toEqual({
      texts: results.flatMap(({ choices }) => choices.map(({ text }) => text)),
      cum_log_probs: logprobs.map((beams) =>
        beams.map((each) =>
          expect.closeTo(
            each.reduce((a, b) => a + b),
            3,
          ),
        ),
      ),
      output_log_probs: logprobs.map((beams) =>
        beams.map((each) => [...each, ...Array(longest - each.length).fill(0)]),
      ),
    });
  },
);
