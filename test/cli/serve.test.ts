import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { cpSync, writeFileSync } from "node:fs";
import { type AddressInfo, connect, createServer } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { hostWarnings } from "../../src/server/host-checks.ts";
import { LIMITS } from "../../src/server/limits.ts";
import { grpcClient, miiRequest } from "../server/grpc-support.ts";
import { CHAT, COMPLETIONS, eventually, readEvents } from "../server/support.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { BIN, Shell } from "./support.ts";

const MODEL = tinyModel("llama3");
afterEach(() => vi.unstubAllEnvs());

async function serve(...args: string[]) {
  const { child, ended } = new Shell().start(["serve", "--port", "0", "--threads", "1", ...args]);
  const [line] = await once(child.stdout, "data");
  expect(line).toMatch(/^Serving .* at http:\/\/127\.0\.0\.1:\d+( and grpc:\S+)?\n$/);
  const urls = line.match(/\w+:\/\/\S+/g);
  const [url] = urls;
  const stream = (body: object, key = "") =>
    fetch(url + COMPLETIONS, {
      method: "POST",
      headers: { authorization: `Bearer ${key}` },
      body: JSON.stringify({ prompt: "Hello", ignore_eos: true, stream: true, ...body }),
    });
  return { child, ended, url, urls, stream };
}

test("takes its model and keys from the environment, and on SIGTERM finishes what is open", async () => {
  vi.stubEnv("LLMBENCH_MODEL", MODEL).stubEnv("LLMBENCH_API_KEYS", "one, two");
  const { child, ended, stream } = await serve("--model-name", "org/chat");
  expect((await stream({})).status).toBe(401);
  const response = await stream({ model: "org/chat", max_tokens: 1000 }, "two");
  child.kill("SIGTERM");
  expect((await readEvents(response)).slice(-2)).toMatchObject([{ choices: [{ finish_reason: "length" }] }, "[DONE]"]);

  const { status, stderr } = await ended;
  expect(status).toBe(0);
  const lines = stderr.match(/^\{.*/gm).map((line) => JSON.parse(line));
  expect(lines.map(({ event }) => event).sort()).toEqual(["draining", "listening", "request", "request", "stopped"]);
  expect(stderr).not.toMatch(/Hello|two/);
});

test.each([
  [[], { temperature: 0.6, max_new_tokens: 2 }, 2],
  [["--generation-config", "none"], {}, 64 - 1],
])("with %j, the sampling defaults %j are applied and logged", async (flags, samplingDefaults, tokens) => {
  const folder = new Shell().path("model");
  cpSync(MODEL, folder, { recursive: true });
  writeFileSync(join(folder, "generation_config.json"), '{"do_sample": true, "temperature": 0.6, "max_new_tokens": 2}');
  const { child, ended, url } = await serve(folder, "--session-len", "64", ...flags);
  const body = JSON.stringify({ messages: "a", add_special_tokens: false, ignore_eos: true });
  expect((await (await fetch(url + CHAT, { method: "POST", body })).json()).usage.completion_tokens).toBe(tokens);
  child.kill("SIGTERM");
  const listening = JSON.parse((await ended).stderr.match(/^.*"listening".*$/m)[0]);
  expect(listening.samplingDefaults).toEqual(samplingDefaults);
});

test("--grpc-port serves gRPC beside HTTP, under the same keys", async () => {
  const server = await serve(MODEL, "--grpc-port", "0", "--api-keys", "key");
  const ask = (headers: object) =>
    grpcClient(server, headers).ask("GeneratorReply", miiRequest("Hello", { max_new_tokens: 3, ignore_eos: true }));
  await expect(ask({})).rejects.toThrow(/UNAUTHENTICATED/);
  expect(await ask({ authorization: "Bearer key" })).toMatchObject({ response: [{ finish_reason: "length" }] });
  server.child.kill("SIGTERM");
  expect((await server.ended).status).toBe(0);
});

test("a second signal ends open requests with an error", async () => {
  const { child, ended, url, stream } = await serve(MODEL, "--max-batch-size", "1");
  const events = readEvents(await stream({ n: 128, max_tokens: 4000 }));
  child.kill("SIGTERM");
  await eventually(async () => expect((await fetch(`${url}/health`)).status).toBe(503));
  // Or it would pass for an echo of the first.
  await sleep(60);
  child.kill("SIGTERM");
  expect((await events).slice(-2)).toMatchObject([{ error: { code: 503 } }, "[DONE]"]);
  expect((await ended).status).toBe(130);
});

test.each(["--port", "--grpc-port"])("a busy %s is reported before the model is looked for", async (flag) => {
  const other = createServer().listen(0, "127.0.0.1");
  onTestFinished(() => void other.close());
  await once(other, "listening");
  const { port } = other.address() as AddressInfo;
  expect(await new Shell().run("serve", "./absent", "--port", "0", flag, String(port))).toMatchObject({
    status: 2,
    stderr: expect.stringMatching(`^error: Cannot listen on 127.0.0.1:${port}: the port is in use.* ${flag}`),
  });
});

test.each([
  [[], /Name a model, or set LLMBENCH_MODEL. For example:\n {2}llmbench serve \S+/],
  [[MODEL, "--api-keys", ""], /take one or more keys/],
  [[MODEL, "--port", "9000", "--grpc-port", "9000"], /both 9000/],
  [[MODEL, "--host", "localhost:8000"], /bare name or address.*--port/],
  [[MODEL, "--allow-origins", "example.com"], /origins like https:/],
])("refuses bad usage (%#)", async (args, message) => {
  expect(await new Shell().run("serve", ...args)).toMatchObject({ status: 2, stderr: expect.stringMatching(message) });
});

test("a low open-file limit is reported at start, with the command that raises it", async () => {
  const command = [process.execPath, BIN, "serve", MODEL, "--port", "0", "--threads", "1", "--max-queue", "744"];
  const child = spawn("sh", ["-c", 'ulimit -n 256 && exec "$@"', "sh", ...command]);
  onTestFinished(() => void child.kill("SIGKILL"));
  child.stdout.once("data", () => child.kill("SIGTERM"));
  expect(await text(child.stderr)).toMatch(/limit of 256 allows about 192 connections.*ulimit -n 1064/);
});

test.each([
  ["dies", "die", /thread exited/],
  ["makes no progress", "freeze", /stalled/],
])("when the engine %s, open requests get an error and the exit status is 1", async (_, fault, cause) => {
  vi.stubEnv("NODE_OPTIONS", `--import ${new URL("engine-fault.mjs", import.meta.url)}`).stubEnv("ENGINE_FAULT", fault);
  const { child, ended, stream } = await serve(MODEL, "--max-batch-size", "1");
  const events = readEvents(await stream({ n: 128, max_tokens: 4000 }));
  child.kill("SIGUSR2");
  expect((await events).slice(-2)).toMatchObject([{ error: { message: expect.stringMatching(cause) } }, "[DONE]"]);
  expect(await ended).toMatchObject({ status: 1, stderr: expect.stringContaining('"event":"engine-failed"') });
});

test("4,096 connections wait for a server that accepts none, and all are then answered", async ({ skip }) => {
  const [obstacle] = hostWarnings(LIMITS.backlog);
  skip(obstacle !== undefined, obstacle);
  const { child, url } = await serve(MODEL);
  child.kill("SIGSTOP");
  const sockets = Array.from({ length: LIMITS.backlog }, () => connect(Number(new URL(url).port), "127.0.0.1"));
  onTestFinished(() => {
    for (const socket of sockets) socket.destroy();
  });
  await Promise.all(sockets.map((socket) => once(socket, "connect")));
  for (const socket of sockets) socket.write("GET /health HTTP/1.1\r\nHost: test\r\n\r\n");
  child.kill("SIGCONT");
  const replies = await Promise.all(sockets.map((socket) => once(socket, "data")));
  expect(new Set(replies.map(([reply]) => reply.toString("latin1", 0, 12)))).toEqual(new Set(["HTTP/1.1 200"]));
});

test("the process can exit while a thread is stuck in native code", () => {
  const stuck = `const sleep = require("koffi").load(null).func("int sleep(int)");
    require("node:worker_threads").parentPort.postMessage(0); sleep(1000)`;
  const script = `import("${packagePath("dist/engine/native/exit.js")}").then(({ exitWithoutWaiting }) =>
    new (require("node:worker_threads").Worker)(process.argv[1], { eval: true })
      .on("message", () => setTimeout(exitWithoutWaiting, 50, 9)))`;
  expect(spawnSync(process.execPath, ["-e", script, stuck], { cwd: packagePath(), timeout: 60_000 }).status).toBe(9);
});

test("keys separated by spaces are refused, and the second is not taken for the model", async () => {
  const { status, stderr } = await new Shell().run("serve", "--api-keys", "first", "second-secret");
  expect([status, stderr]).toEqual([2, expect.stringContaining("with commas")]);
  expect(stderr).not.toContain("second-secret");
});
