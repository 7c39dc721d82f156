import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { freePort } from "../../src/bench/run/port.ts";
import { reach } from "../bench/targets/remote-support.ts";
import { Shell } from "../cli/support.ts";
import { startPeer } from "./start.ts";

const folder = mkdtempSync(join(tmpdir(), "llmbench-triton-"));
const urls: Record<string, string> = {};
let triton: Awaited<ReturnType<typeof startPeer>>;

beforeAll(async () => {
  const [http, grpc] = [`${await freePort()}`, `${await freePort()}`];
  triton = await startPeer("triton", /Started HTTPService/, "triton/server.py", folder, http, grpc);
  Object.assign(urls, { http: `http://127.0.0.1:${http}`, grpc: `grpc://127.0.0.1:${grpc}` });
});
afterAll(async () => {
  await triton?.stop();
  rmSync(folder, { recursive: true });
});

describe.each(["http", "grpc"])("Triton's own server, over %s", (wire) => {
  const reachModel = (model, generation = {}) => reach(urls[wire], { endpoint: { model }, generation });

  async function stress(model) {
    const shell = new Shell();
    const flags = [
      "--model",
      model,
      "-c",
      "26",
      "-n",
      "26",
      "--warmup",
      "0",
      "--max-tokens",
      "12",
      "--json",
      "run.json",
    ];
    const { status, stderr } = await shell.run("stress", "--url", urls[wire], ...flags);
    expect(status, stderr).toBe(0);
    const { requests, tokens, findings } = shell.json("run.json");
    expect([requests.completed, tokens.output]).toEqual([26, 26 * 12]);
    return findings.find(({ code }) => code === "serialised")?.message;
  }

  test("a bare URL lists the models that take text", async () => {
    await expect(reach(urls[wire])).rejects.toThrow(
      /--model:\s+ensemble\s+old_unstreamed\s+tensorrt_llm_bls\s+vllm_model$/,
    );
    await expect(reachModel("other")).rejects.toThrow("no model other");
  });

  test.each([
    ["ensemble", true],
    ["tensorrt_llm_bls", true],
    ["vllm_model", true],
    ["old_unstreamed", false],
  ])("%s takes every setting and answers, streamed or not", async (model, canStream) => {
    for (const stream of [true, false]) {
      const { send, server } = await reachModel(model, { stream, temperature: 0.5, topK: 3, stop: ["a", "b"] });
      expect(server).toMatchObject({ protocol: "triton", software: "triton" });
      const reply = await send({ outputTokens: 4 });
      expect(reply).toMatchObject({ outcome: "completed", text: " word".repeat(4) });
      expect(reply.chunksMs).toHaveLength(stream && canStream ? 4 : 1);
      if (model === "vllm_model")
        expect(reply).toMatchObject({ inputTokens: 7, outputTokens: 4, tokenSource: "usage" });
    }
  });

  test("an error after three tokens fails the request, in the server's words", async () => {
    const { send } = await reachModel("tensorrt_llm_bls");
    expect(await send({ prompt: "Fail", outputTokens: 8 })).toMatchObject({
      outcome: "failed",
      error: { cause: "server", message: "The model gave up." },
    });
  });

  test("26 clients find one BLS instance serialised, and the ensemble not", async () => {
    expect(await stress("tensorrt_llm_bls")).toMatch(/The rest queued.*bls_instance_count.*ensemble/s);
    expect(await stress("ensemble")).toBeUndefined();
  });
});
