import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { Server, ServerCredentials } from "@grpc/grpc-js";
import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { checkProxy, createProbe } from "../../../src/bench/targets/http/probe.ts";
import { chooseProxy } from "../../../src/bench/targets/http/proxy.ts";
import { MII_SERVICE } from "../../../src/protocols/mii/service.ts";
import { exemptFromProxy, findProxy } from "../../../src/proxy.ts";
import { startMockProxy } from "../../support/proxy-server.ts";
import { reach } from "./remote-support.ts";
import { chatWith, DONE, delta, endpointAt, GOOD_STREAM, scriptedServer } from "./scripted-server.ts";

const COMPLETED = { outcome: "completed", text: "ab" };
const OPTIONS = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -";
const PEM = execFileSync("openssl", OPTIONS.split(" "), { stdio: "pipe" });
const TLS = { key: PEM, cert: PEM };
const INSECURE = { endpoint: { insecure: true } };

afterEach(() => void vi.unstubAllEnvs());

function setVariables(variables: Record<string, string>): void {
  for (const name of Object.keys(process.env)) if (/_proxy$/i.test(name)) vi.stubEnv(name, undefined);
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value);
}

async function behindProxy(server: { url: string }, login = "me:p%40ss") {
  const proxy = await startMockProxy(server, "me:p@ss");
  const url = `http://${login}@${proxy.address}`;
  setVariables({ HTTP_PROXY: url, HTTPS_PROXY: url });
  return proxy;
}

test.each([
  ["http://a.test", { HTTP_PROXY: "p:1" }, "http://p:1"],
  ["http://a.test", { HTTP_PROXY: "p:1", http_proxy: "https://me:secret@q/" }, "https://q"],
  ["http://a.test", { HTTP_PROXY: "p:1", http_proxy: "" }, undefined],
  ["http://a.test", { HTTPS_PROXY: "p:1" }, undefined],
  ["https://a.test", { HTTP_PROXY: "p:1" }, undefined],
  ["https://a.test", { ALL_PROXY: "p:1" }, "http://p:1"],
  ["grpc://a.test:1", { HTTP_PROXY: "p:1" }, "http://p:1"],
  ["grpc://a.test:1", { HTTP_PROXY: "p:1", HTTPS_PROXY: "q:1" }, "http://q:1"],
  ["http://localhost:8000", { HTTP_PROXY: "p:1" }, undefined],
  ["http://[::1]:8000", { HTTP_PROXY: "p:1" }, undefined],
  ["grpc://127.0.0.2:8000", { HTTP_PROXY: "p:1" }, undefined],
  ["http://localhost:8000", { ALL_PROXY: "socks5://127.0.0.1:1" }, undefined],
  ["http://localhost:8000", { HTTP_PROXY: "127.0.0.1:1" }, "http://127.0.0.1:1"],
])("%s with %j has the proxy %s", (url, variables, name) => {
  setVariables(variables);
  expect(findProxy(new URL(url))?.name).toBe(name);
});

test.each([
  ["*", "a.test", true],
  ["b.test, A.test", "a.test", true],
  [".a.test", "x.a.test", true],
  ["*.a.test", "x.a.test", true],
  ["a.test", "xa.test", false],
  ["a.test:80", "a.test", true],
  ["a.test:8000", "a.test:8001", false],
  ["192.0.2.0/24", "192.0.2.7", true],
  ["192.0.2.0/30", "192.0.2.7", false],
  ["192.0.2.0/99,2.7,,", "192.0.2.7", false],
  ["2001:db8::/32", "[2001:db8::5]", true],
  ["[2001:db8::5]:80", "[2001:db8:0::5]", true],
])("NO_PROXY=%s exempts %s: %s", (NO_PROXY, host, isExempt) => {
  setVariables({ HTTP_PROXY: "p:1", NO_PROXY });
  expect(findProxy(new URL(`http://${host}`)) === undefined).toBe(isExempt);
});

test("a server that we started is exempt, and the user's exemptions stay", () => {
  setVariables({ HTTP_PROXY: "127.0.0.1:1", NO_PROXY: "a.test" });
  exemptFromProxy("http://127.0.0.1:2");
  expect(process.env.NO_PROXY).toBe("a.test,127.0.0.1:2");
});

test.each(["ftp://me:hunter2@p", "http://me:12/hunter2@p", "http://me:hunter2#@p"])("%s is refused unquoted", (url) => {
  setVariables({ HTTP_PROXY: url });
  expect(() => findProxy(new URL("http://a.test"))).toThrow(/^HTTP_PROXY must be(?!.*hunter2)/);
});

test("plain HTTP is forwarded with the proxy's login, on a connection that is kept", async () => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM));
  const proxy = await behindProxy(server);
  const send = await chatWith(server.url);
  expect([await send(), await send()]).toMatchObject([COMPLETED, COMPLETED]);
  expect((await createProbe(endpointAt(server.url))(`${server.url}/metrics?a=1`)).text).toBe(GOOD_STREAM);
  const chat = `POST ${server.url}/v1/chat/completions`;
  expect(proxy.requests.map(({ method, url }) => `${method} ${url}`)).toEqual([
    chat,
    chat,
    `GET ${server.url}/metrics?a=1`,
  ]);
  expect(proxy.requests[1].socket).toBe(proxy.requests[0].socket);
});

test("a request is sent again only if a forwarding proxy closed a used connection, and only once", async () => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM));
  const proxy = await behindProxy(server);
  const send = await chatWith(server.url);
  const outcomes = [];
  for (const hangUps of [1, 0, 1, 2]) {
    proxy.hangUps = hangUps;
    outcomes.push((await send()).outcome);
  }
  expect(outcomes).toEqual(["failed", "completed", "completed", "failed"]);
  expect([proxy.requests.length, server.requests.length]).toEqual([6, 2]);
});

test("HTTPS goes through one tunnel, which keeps the two logins apart and checks the certificate", async () => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM), TLS);
  const proxy = await behindProxy(server);
  const send = await chatWith(server.url, { endpoint: { insecure: true, headers: { authorization: "Bearer key" } } });
  expect([await send(), await send()]).toMatchObject([COMPLETED, COMPLETED]);
  expect(proxy.requests.map(({ method, url, headers }) => [method, url, headers.authorization])).toEqual([
    ["CONNECT", new URL(server.url).host, undefined],
  ]);
  expect(server.requests[0].headers).not.toHaveProperty("proxy-authorization");
  expect((await (await chatWith(server.url))()).error.message).toContain("self-signed");
  await expect(createProbe(endpointAt(server.url))(server.url)).rejects.toThrow(/through the proxy.*self-signed/);
});

test("chunks that come through a tunnel are stamped as they arrive", async () => {
  let wroteMs = 0;
  const server = await scriptedServer(async (response) => {
    response.write(delta({ content: "a" }));
    // Many turns of the loop, so that the chunk gets through however busy the machine is.
    for (let turn = 0; turn < 30; turn++) await sleep(2);
    wroteMs = performance.now();
    response.end(delta({ content: "b" }, "length") + DONE);
  }, TLS);
  await behindProxy(server);
  const { chunksMs } = await (await chatWith(server.url, INSECURE))();
  expect(chunksMs.map((ms) => ms > wroteMs)).toEqual([false, true]);
});

test("without keep-alive, each request opens a tunnel inside its latency", async () => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM), TLS);
  const proxy = await behindProxy(server);
  const send = await chatWith(server.url, { endpoint: { insecure: true, keepAlive: false } });
  const timed = { ...COMPLETED, connectMs: expect.any(Number) };
  expect([await send(), await send()]).toMatchObject([timed, timed]);
  expect(proxy.requests).toHaveLength(2);
});

test.each([undefined, TLS])("a proxy that refuses or is down is named, and its password is not", async (tls) => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM), tls);
  const proxy = await behindProxy(server, "me:hunter2");
  const check = () => checkProxy(endpointAt(server.url));
  await expect(check()).rejects.toThrow(/^The proxy http:\/\/127.0.0.1:\d+ refused the login \(HTTP 407(?!.*hunter2)/);
  proxy.close();
  await expect(check()).rejects.toThrow(/^The proxy \S+ gave no answer: connect ECONNREFUSED.*NO_PROXY/);
  const { error } = await (await chatWith(server.url))();
  expect(error).toMatchObject({ cause: "connect", message: expect.stringMatching(/^The proxy (?!.*hunter2)/) });
  expect(server.requests).toEqual([]);
});

test("a tunnel that is refused fails its request, and the next one tries again", async () => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM), TLS);
  const proxy = await behindProxy(server);
  const send = await chatWith(server.url, INSECURE);
  proxy.refusal = 403;
  expect((await send()).error).toMatchObject({ cause: "connect", message: expect.stringContaining("403 Forbidden") });
  proxy.refusal = 0;
  expect(await send()).toMatchObject(COMPLETED);
});

test("a proxy that says nothing ends at the timeout, and is hung up on", async () => {
  const closed = [];
  const silent = createServer((socket) => closed.push(once(socket.resume(), "close")));
  await once(silent.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void silent.close());
  const address = `127.0.0.1:${silent.address().port}`;
  setVariables({ HTTPS_PROXY: address });
  const url = `https://${address}`;
  await expect(createProbe(endpointAt(url), 50)(url)).rejects.toThrow(/^The proxy .*timeout/);
  const send = await chatWith(url, { timeoutMs: 50, endpoint: { keepAlive: false } });
  expect((await send()).outcome).toBe("failed");
  await Promise.all(closed);
});

test("--insecure does not excuse the proxy's own certificate, and SOCKS is refused", async () => {
  const server = await scriptedServer((response) => response.end(GOOD_STREAM), TLS);
  setVariables({ HTTPS_PROXY: `https://${(await startMockProxy(server, undefined, PEM)).address}` });
  await expect(checkProxy(endpointAt(server.url, { insecure: true }))).rejects.toThrow(/proxy.*NODE_EXTRA_CA_CERTS/);
  setVariables({ ALL_PROXY: "socks5h://127.0.0.1:1" });
  expect(() => chooseProxy(new URL("https://a.test"))).toThrow(/Set ALL_PROXY to an http:\/\/ proxy/);
});

test.each(["grpc", "grpcs"])("%s goes through a tunnel, and names the server as its authority", async (scheme) => {
  const hosts = new Set();
  const grpc = new Server();
  grpc.addService(MII_SERVICE, {
    GeneratorReply: (_, respond) => respond(null, {}),
    GeneratorReplyStream(call) {
      hosts.add(call.getHost());
      call.write({ response: [{ response: "a", finish_reason: "length", prompt_tokens: 1, generated_tokens: 1 }] });
      call.end();
    },
  });
  const security =
    scheme === "grpc"
      ? ServerCredentials.createInsecure()
      : ServerCredentials.createSsl(null, [{ private_key: PEM, cert_chain: PEM }]);
  const port = await new Promise((resolve) => grpc.bindAsync("127.0.0.1:0", security, (_, port) => resolve(port)));
  onTestFinished(() => grpc.forceShutdown());
  const url = `${scheme}://127.0.0.1:${port}`;
  const proxy = await behindProxy({ url });
  expect(await (await reach(url, INSECURE)).send()).toMatchObject({ outcome: "completed", text: "a" });
  expect(new Set(proxy.requests.map(({ method, url }) => `${method} ${url}`))).toEqual(
    new Set([`CONNECT 127.0.0.1:${port}`]),
  );
  expect([...hosts]).toEqual([`127.0.0.1:${port}`]);
});
