import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:net";
import { setTimeout } from "node:timers/promises";
import { expect, onTestFinished, test } from "vitest";
import { chatWith, DONE, delta, GOOD_STREAM, scriptedServer } from "./scripted-server.ts";

const COMPLETED = { outcome: "completed", finishReason: "length" };
const TOKEN = delta({ content: "a" });
const answering = () => scriptedServer((response) => response.end(GOOD_STREAM));

test("a prepared request has its connection, and sends nothing until it is told to", async () => {
  const served = await answering();
  const send = await (await chatWith(served.url)).prepare();
  await expect.poll(() => served.connections).toBe(1);
  await setTimeout(50);
  expect(served.requests).toEqual([]);
  const beforeMs = performance.now();
  const reply = await send();
  expect(reply).toMatchObject({ ...COMPLETED, connectMs: undefined });
  expect(reply.sentMs).toBeGreaterThanOrEqual(beforeMs);
});

test("one client keeps one connection, even where the body ends after the answer", async () => {
  const served = await scriptedServer((response) =>
    response.write(GOOD_STREAM, () => setImmediate(() => response.end())),
  );
  const send = await chatWith(served.url);
  for (let count = 0; count < 5; count++) expect(await send()).toMatchObject(COMPLETED);
  expect(served.connections).toBe(1);
});

test("llama-server, which closes after a stream, gets a new connection for each request, before the clock", async () => {
  const served = await answering();
  const send = await chatWith(served.url, { software: "llama.cpp" });
  for (let count = 0; count < 3; count++) expect(await send()).toMatchObject({ ...COMPLETED, connectMs: undefined });
  expect(served.connections).toBe(3);
});

test("without keep-alive, each request connects after the clock has started", async () => {
  const served = await answering();
  const chat = await chatWith(served.url, { endpoint: { keepAlive: false } });
  for (let count = 0; count < 3; count++) {
    const send = await chat.prepare();
    await setTimeout(10);
    expect(served.connections).toBe(count);
    const { connectMs, sentMs, chunksMs } = await send();
    expect(connectMs).toBeGreaterThan(0);
    expect(chunksMs[0] - sentMs).toBeGreaterThan(connectMs);
  }
});

test("a connection that the server closed while it waited is made again", async () => {
  const served = await answering();
  const chat = await chatWith(served.url);
  await chat();
  const send = await chat.prepare();
  served.server.closeAllConnections();
  await setTimeout(20);
  await setTimeout(1);
  expect(await send()).toMatchObject(COMPLETED);
});

test("a stream that stays open succeeds at [DONE], each time", async () => {
  const send = await chatWith((await scriptedServer((response) => response.write(GOOD_STREAM))).url);
  for (let count = 0; count < 3; count++) expect(await send()).toMatchObject(COMPLETED);
});

test("a body that only the connection's end delimits is read whole", async () => {
  const body = JSON.stringify({
    choices: [{ message: { content: "a" }, finish_reason: "length" }],
    usage: { completion_tokens: 2 },
  });
  const server = createServer((socket) => socket.once("data", () => socket.end(`HTTP/1.0 200 OK\r\n\r\n${body}`)));
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close());
  const send = await chatWith(`http://127.0.0.1:${server.address().port}`);
  expect([await send(), await send()]).toMatchObject([COMPLETED, COMPLETED]);
});

test.each([
  ["hangs after its tokens", (response) => response.write(TOKEN.repeat(3)), "lost-final", true],
  ["hangs before any", (response) => response.flushHeaders(), "timeout", true],
  ["breaks after its tokens", (response) => response.write(TOKEN, () => response.destroy()), "lost-final", undefined],
  ["breaks before any", (response) => response.destroy(), "connection", undefined],
])("a stream that %s fails once, and is not sent again", async (_, handle, cause, timedOut) => {
  const served = await scriptedServer(handle);
  const { error, sentMs, endMs } = await (await chatWith(served.url, { timeoutMs: 500 }))();
  expect([error.cause, error.timedOut, served.requests.length]).toEqual([cause, timedOut, 1]);
  if (timedOut) expect(endMs - sentMs).toBeGreaterThanOrEqual(500);
});

test("keep-alive comments hold off the timeout, but not for ever", async () => {
  const { url } = await scriptedServer((response) => {
    const pings = setInterval(() => response.write(":\n\n"), 5);
    response.on("close", () => clearInterval(pings)).write(TOKEN);
  });
  const { error, sentMs, endMs } = await (await chatWith(url, { timeoutMs: 150 }))();
  expect(error.cause).toBe("lost-final");
  expect(endMs - sentMs).toBeGreaterThanOrEqual(1500);
});

test("a request in the server's queue does not time out while another gets text", async () => {
  let slot = Promise.resolve();
  let tokens = 80;
  const { url } = await scriptedServer((response) => {
    slot = slot.then(async () => {
      do response.write(TOKEN);
      while (await setTimeout(10, --tokens > 0));
      response.end(DONE);
    });
  });
  const send = await chatWith(url, { timeoutMs: 400 });
  expect(await Promise.all([send(), send()])).toMatchObject([{ outcome: "completed" }, { outcome: "completed" }]);
});

test("an interrupted request keeps the chunks that had come, and its connection is dropped", async () => {
  const controller = new AbortController();
  const closed = [];
  const { url } = await scriptedServer(async (response) => {
    closed.push(once(response, "close"));
    response.write(TOKEN.repeat(2));
    await setTimeout(20);
    await setTimeout(1);
    controller.abort();
  });
  expect(await (await chatWith(url))(controller.signal)).toMatchObject({ outcome: "interrupted", outputTokens: 2 });
  await closed[0];
});

test("a server that has gone fails requests as connect", async () => {
  const { url, server } = await answering();
  await once(server.close(), "close");
  const send = await chatWith(url);
  const failed = { error: { cause: "connect", message: expect.stringContaining("ECONNREFUSED") } };
  expect([await send(), await send()]).toMatchObject([failed, failed]);
});

test("a thread that was too busy to read says for how long", async () => {
  const { url } = await scriptedServer((response) => {
    response.write(GOOD_STREAM, () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 200));
  });
  expect((await (await chatWith(url))()).readLag.firstReadMs).toBeGreaterThan(90);
});

test("TLS checks the certificate unless told not to", async () => {
  const options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -";
  const pem = execFileSync("openssl", options.split(" "), { stdio: "pipe" });
  const served = await scriptedServer((response) => response.end(GOOD_STREAM), { key: pem, cert: pem });
  expect((await (await chatWith(served.url))()).error).toMatchObject({
    cause: "connect",
    message: expect.stringContaining("self-signed"),
  });
  expect(served.requests).toEqual([]);
  const send = await chatWith(served.url, { endpoint: { insecure: true } });
  expect([await send(), await send()]).toMatchObject([COMPLETED, COMPLETED]);
});
