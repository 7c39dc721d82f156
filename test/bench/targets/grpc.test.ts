import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:net";
import { credentials, Server, ServerCredentials, status } from "@grpc/grpc-js";
import { expect, onTestFinished, test, vi } from "vitest";
import { MII_SERVICE } from "../../../src/protocols/mii/service.ts";
import { TRITON_SERVICE } from "../../../src/protocols/triton/service.ts";
import { encodeElements } from "../../../src/protocols/triton/tensors.ts";
import { reach } from "./remote-support.ts";
import { ENSEMBLE } from "./triton-support.ts";

async function grpcServer(definition, handlers, security = ServerCredentials.createInsecure()) {
  const grpc = new Server();
  grpc.addService(definition, handlers);
  const injector = grpc.createConnectionInjector(security);
  const sockets = [];
  const server = createServer((socket) => sockets.push(socket) && injector.injectConnection(socket));
  await once(server.listen(0, "127.0.0.1"), "listening");
  const drop = () => sockets.map((socket) => socket.destroy());
  const close = () => server.close() && drop();
  onTestFinished(close);
  return { url: `grpc://127.0.0.1:${server.address().port}`, sockets, drop, close };
}

const answering = (reply) => (_, respond) => respond(null, reply);

/** A Triton that passes the check, and then answers each request with `script`. */
async function triton(script, options = {}) {
  let next = (call) => call.write(text("a", true)) && call.end();
  const server = await grpcServer(TRITON_SERVICE, {
    ServerMetadata: answering({ name: "triton" }),
    RepositoryIndex: answering({ models: [{ name: "ensemble", state: "READY" }] }),
    ModelConfig: answering({ config: ENSEMBLE }),
    ModelStreamInfer: (call) => call.on("data", (request) => next(call, server, request)),
  });
  const remote = await reach(server.url, options);
  next = script;
  return { ...server, ...remote };
}

function text(words, final) {
  const outputs = words === undefined ? [] : [{ name: "text_output", datatype: "BYTES", shape: [1], data: [words] }];
  const parameters = final === undefined ? {} : { triton_final_response: { bool_param: final } };
  return { infer_response: { parameters, outputs, raw_output_contents: outputs.map(encodeElements) } };
}

const saying =
  (...messages) =>
  (call) => {
    for (const message of messages) call.write(message);
    return call;
  };
const ending =
  (...messages) =>
  (call) =>
    saying(...messages)(call).end();
const A = text("a", false);
const failed = (cause, message = expect.any(String)) => ({ outcome: "failed", error: { cause, message } });

test.each([
  ["a final response with no outputs", ending(A, A, text(undefined, true)), { outcome: "completed", outputTokens: 2 }],
  ["a stream left open after the final response", saying(A, text("b", true)), { outcome: "completed", text: "ab" }],
  ["a server too old to mark the final response", ending(text("a"), text("b")), { outcome: "completed", text: "ab" }],
  ["a stream that ends with no final response", ending(A), failed("lost-final")],
  ["an error in a message", saying(A, { error_message: "No memory" }), failed("server", "No memory")],
  ["no response", ending(), failed("empty")],
  [
    "a broken tensor",
    saying({ infer_response: { ...A.infer_response, raw_output_contents: [Buffer.of(9)] } }),
    failed("malformed"),
  ],
  [
    "an error status",
    (call) => saying(A, A)(call).emit("error", { code: status.UNAVAILABLE, details: "Stopping" }),
    { ...failed("grpc-UNAVAILABLE", "Stopping"), text: "aa" },
  ],
  ["a connection that drops at once", (_, server) => server.drop(), failed("connection")],
  ["a connection that drops later", (call, server) => call.write(A, server.drop), failed("lost-final")],
])("Triton: %s", async (_, script, reply) => {
  expect(await (await triton(script)).send()).toMatchObject(reply);
});

test("silence ends at the timeout, and the call is cancelled", async () => {
  const cancelled = vi.fn();
  const { send } = await triton((call) => call.on("cancelled", cancelled), { timeoutMs: 300 });
  expect(await send()).toMatchObject(failed("timeout"));
  await vi.waitFor(() => expect(cancelled).toHaveBeenCalled(), 60_000);
});

test("a server that has gone fails requests at once", async () => {
  const { send, close } = await triton(ending());
  close();
  expect(await send()).toMatchObject(failed("connect", expect.stringContaining("ECONNREFUSED")));
});

test.each([
  [true, 3],
  [false, 6],
])("with keep-alive %s, two rounds of three requests use %i connections", async (keepAlive, connections) => {
  const calls = [];
  const endpoint = { keepAlive, headers: { "x-team": "blue" } };
  const { send } = await triton((call) => calls.push(call) % 3 || calls.slice(-3).map(ending(text("a", true))), {
    endpoint,
  });
  const peers = new Set();
  for (const _ of [1, 2]) {
    await Promise.all([send(), send(), send()]);
    for (const call of calls.slice(-3)) peers.add(call.getPeer());
  }
  expect(peers.size).toBe(connections);
  expect(calls[0].metadata.get("x-team")).toEqual(["blue"]);
});

const reply = (finish_reason, generated_tokens) => ({ response: [{ response: "a", finish_reason, generated_tokens }] });

test.each([
  [[reply("none", 1), reply("length", 3)], { outcome: "completed", outputTokens: 3 }],
  [[reply("none", 1)], failed("lost-final")],
])("MII is found from a bare URL, and its stream %j gives %j", async (messages, expected) => {
  const { url } = await grpcServer(
    { ...MII_SERVICE, ...TRITON_SERVICE },
    {
      // As its load balancer answers a call that it does not know.
      ServerMetadata: (_, respond) => respond({ code: status.UNKNOWN, details: "Error in service handler!" }),
      GeneratorReply: answering({}),
      GeneratorReplyStream: ending(...messages),
    },
  );
  expect(await (await reach(url)).send()).toMatchObject(expected);
});

test("a gRPC server of another kind, or none, is bad input", async () => {
  const { url, close } = await grpcServer(MII_SERVICE, {});
  await expect(reach(url)).rejects.toThrow("does not fit any protocol");
  close();
  await expect(reach(url)).rejects.toThrow(/no answer over gRPC.*ECONNREFUSED/);
});

async function tlsServer(certifiedAddress) {
  const options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -";
  const args = [...options.split(" "), "-addext", `subjectAltName=IP:${certifiedAddress}`];
  const pem = execFileSync("openssl", args, { stdio: "pipe" });
  const handlers = { GeneratorReply: answering({}), GeneratorReplyStream: ending(reply("length", 1)) };
  const security = ServerCredentials.createSsl(null, [{ private_key: pem, cert_chain: pem }]);
  return { pem, url: (await grpcServer(MII_SERVICE, handlers, security)).url.replace("grpc", "grpcs") };
}

test("grpcs checks the certificate unless told not to, and Node has no warning for an address", async () => {
  const warn = vi.spyOn(process, "emitWarning");
  const { url } = await tlsServer("127.0.0.1");
  await expect(reach(url)).rejects.toThrow(/self-signed.*--insecure/);
  expect(await (await reach(url, { endpoint: { insecure: true } })).send()).toMatchObject({ outcome: "completed" });
  expect(warn).not.toHaveBeenCalled();
});

test("a trusted certificate must be for the URL's address", async () => {
  const [right, wrong] = [await tlsServer("127.0.0.1"), await tlsServer("127.0.0.2")];
  const { createSsl } = credentials;
  const trust = vi.spyOn(credentials, "createSsl");
  onTestFinished(() => trust.mockRestore());
  trust.mockImplementation((_, ...rest) => createSsl(right.pem, ...rest));
  expect(await (await reach(right.url)).send()).toMatchObject({ outcome: "completed" });
  trust.mockImplementation((_, ...rest) => createSsl(wrong.pem, ...rest));
  await expect(reach(wrong.url)).rejects.toThrow(/127.0.0.1 is not in the cert's list/);
});
