import { afterAll, beforeAll, expect, test } from "vitest";
import { InProcessTarget } from "../../../src/bench/targets/in-process.ts";
import { InputError } from "../../../src/errors.ts";
import { VERSION } from "../../../src/version.ts";
import { Shell } from "../../cli/support.ts";
import { scriptedGrpcServer } from "../../server/grpc-support.ts";
import { type TinyServer, tinyServer } from "../../server/support.ts";
import { reach } from "./remote-support.ts";

const endpoint = { headers: { authorization: "Bearer secret" } };
const prompt = "The quick brown fox";

let server: TinyServer;
beforeAll(async () => {
  server = await tinyServer({ grpcPort: 0, modelName: "org/tiny", apiKeys: ["secret"] });
});
afterAll(() => server.close());

const HTTP = 0;
const GRPC = 1;

test.each([
  ["triton", HTTP, "", "triton", true],
  ["triton", HTTP, "/v2/models/ensemble/generate_stream", undefined, true],
  ["triton", HTTP, "/v2/models/org/tiny/versions/1/generate", undefined, false],
  ["triton", GRPC, "", undefined, true],
  ["mii", HTTP, "", "mii", false],
  ["mii", HTTP, "/mii/org/tiny", undefined, false],
  ["mii", GRPC, "", "mii", true],
])(
  "%s on port %i at '%s' (--protocol %s) gives the engine's own answer",
  async (name, port, path, protocol, streams) => {
    const [whole] = await server.pipe.generate(prompt, { maxTokens: 12, ignoreEos: true });
    const stop = /[a-z]{2}/.exec(whole.text)[0];
    for (const stream of [true, false]) {
      const found = (generation) =>
        reach(server.urls[port] + path, { endpoint, protocol, generation: { stream, temperature: 0, ...generation } });
      const remote = await found({});
      expect(remote.server).toMatchObject({ protocol: name, software: "llmbench" });
      expect(remote.server.model).toBe(path.includes("ensemble") ? "ensemble" : "org/tiny");
      expect(remote.server.metricsUrl).toBe(port === HTTP ? `${server.url}/metrics` : undefined);
      expect(remote.generation.stream).toBe(stream && streams);
      expect(remote.notices).toEqual(stream && !streams ? [expect.stringContaining("not streamed")] : []);
      const counts = { inputTokens: whole.promptTokens, outputTokens: 12, tokenSource: "usage" };
      expect(await remote.send({ prompt, outputTokens: 12 })).toMatchObject({
        outcome: "completed",
        text: whole.text,
        ...counts,
      });

      const stopped = await (await found({ stop: [stop] })).send({ prompt, outputTokens: 12 });
      expect(stopped).toMatchObject({ text: whole.text.split(stop)[0], finishReason: "stop" });
    }
  },
);

test.each([
  ["triton", HTTP, { lora_task_id: 1 }, "http-400"],
  ["triton", GRPC, { lora_task_id: 1 }, "server"],
  ["mii", HTTP, { num_beams: 2 }, "http-400"],
  ["mii", GRPC, { num_beams: 2 }, "grpc-INVALID_ARGUMENT"],
])("%s on port %i passes %j on, and needs the key", async (protocol, port, extraBody, cause) => {
  const { send } = await reach(server.urls[port], { endpoint, protocol, generation: { extraBody } });
  expect((await send()).error).toEqual({ cause, message: expect.stringContaining(Object.keys(extraBody)[0]) });
  const keyless = await reach(server.urls[port], { protocol }).catch((error) => error);
  expect(keyless).toBeInstanceOf(InputError);
  expect(keyless.message).toContain("--api-key");
});

test.each(["./models/tiny/", "/models/tiny", "../tiny"])(
  "a model served as %s is found on every route",
  async (modelName) => {
    const { urls } = await scriptedGrpcServer({ modelName });
    for (const url of urls) {
      for (const protocol of ["triton", "mii"]) {
        expect(await (await reach(url, { protocol })).send({ prompt: "1" })).toMatchObject({ outputTokens: 4 });
      }
    }
    const body = JSON.stringify({ prompts: ["1"], max_new_tokens: 1 });
    expect((await fetch(`${urls[HTTP]}/mii/tiny-mii-deployment`, { method: "POST", body })).status).toBe(200);
  },
);

test("stress needs only a grpc URL", async () => {
  const shell = new Shell();
  const flags = ["-c", "4", "--max-tokens", "8", "--api-key", "secret", "--json", "run.json"];
  const { status, stderr } = await shell.run("stress", "--url", server.urls[GRPC], ...flags);
  expect(status, stderr).toBe(0);
  expect(shell.json("run.json")).toMatchObject({
    requests: { completed: 8, failed: 0 },
    tokens: { output: 64 },
    settings: { protocol: "triton", model: "org/tiny" },
  });
});

test("the server gives its version, and the id of a request", async () => {
  const { server: found, send } = await reach(`${server.url}/v1/completions`, { endpoint });
  expect([found.version, (await send()).requestId]).toEqual([VERSION, expect.stringMatching(/\w{8}/)]);
});

test("a request to the in-process engine can be cancelled", async () => {
  const target = new InProcessTarget(server.pipe, { seed: 0, stream: false });
  const request = {
    index: 0,
    turn: 0,
    prompt: Int32Array.of(5, 6),
    inputTokens: 2,
    outputTokens: 400,
    cancelAfterChunks: 1,
  };
  const reply = await (await target.prepare(request, new AbortController().signal))();
  expect([reply.outcome, reply.tokenIds.length]).toEqual(["cancelled", reply.outputTokens]);
  expect(reply.outputTokens).toBeLessThan(400);
});
