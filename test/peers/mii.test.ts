import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { Shell } from "../cli/support.ts";
import { tinyServer } from "../server/support.ts";
import { askPeer } from "./run.ts";
import { startPeer } from "./start.ts";

test("MII's client gets the engine's answers from serve, and cannot stop it", async () => {
  const server = await tinyServer({ grpcPort: 0 });
  onTestFinished(server.close);
  const prompts = ["The quick brown fox", "你是谁"];
  const expected = await server.pipe.generate(prompts, { maxTokens: 12 });
  const heard = await askPeer("mii", new URL(server.urls[1]).port, ...prompts);

  const replies = expected.map(({ text, promptTokens, outputTokens, finishReason }) => ({
    generated_text: text,
    prompt_length: promptTokens,
    generated_length: outputTokens,
    finish_reason: finishReason,
  }));
  expect(heard.whole).toEqual(replies);
  expect(heard.streamed.pop()).toEqual({ ...replies[0], generated_text: "" });
  expect(heard.streamed.map((reply) => reply.generated_text).join("")).toBe(expected[0].text);
  expect(new Set(heard.streamed.map((reply) => reply.finish_reason))).toEqual(new Set(["none"]));
  expect(heard.unsupported).toMatch(/^INVALID_ARGUMENT: 'num_beams' is not supported/);
  expect(heard.terminate).toMatch(/^UNIMPLEMENTED/);
});

describe("stress, against MII's gateway and load balancer", () => {
  let mii: Awaited<ReturnType<typeof startPeer>>;
  beforeAll(async () => {
    mii = await startPeer("mii", /^ports (?<http>\d+) (?<grpc>\d+)$/, "mii_server.py");
  });
  afterAll(() => mii?.stop());
  const urlOf = (scheme) => `${scheme}://127.0.0.1:${mii.match.groups[scheme]}`;

  test.each([
    ["grpc", "", [], true],
    ["grpc", "", ["--no-stream"], false],
    ["http", "/mii/gpt2-mii-deployment", [], false],
    ["http", "", ["--model", "gpt2"], false],
  ])("%s at '%s' with %j", async (scheme, path, flags, stream) => {
    const shell = new Shell();
    const load = ["-c", "3", "--max-tokens", "5", "--json", "run.json"];
    const { status, stderr } = await shell.run("stress", "--url", urlOf(scheme) + path, ...load, ...flags);
    expect(status, stderr).toBe(0);
    expect(shell.json("run.json")).toMatchObject({
      requests: { completed: 6, failed: 0 },
      tokens: { input: 6 * 7, output: 6 * 5 },
      settings: { protocol: "mii", software: "mii", stream },
    });
  });

  test("the gateway lists no deployment, so its bare URL asks for one", async () => {
    const { status, stderr } = await new Shell().run("stress", "--url", urlOf("http"), "-c", "1");
    expect([status, stderr]).toEqual([2, expect.stringContaining("MII does not list its deployments")]);
  });
});
