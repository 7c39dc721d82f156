import { once } from "node:events";
import { Agent, createServer, request } from "node:http";
import { connect } from "node:net";
import { text } from "node:stream/consumers";
import { expect, onTestFinished, test } from "vitest";
import { Acceptor, bind } from "../../src/server/listener.ts";
import { scriptedEngine } from "../engine/scripted-engine.ts";
import { COMPLETIONS, startTestServer } from "./support.ts";

const CLIENTS = 100;

/** Gives a server with these clients in its backlog: they have connected, and the event loop has not turned since. */
async function serverWithBacklog() {
  const server = createServer((_, response) => response.end("served"));
  const acceptor = new Acceptor(server);
  const { port } = await bind(server, "127.0.0.1", 0, "--port");
  onTestFinished(() => void server.close());
  const clients = Array.from({ length: CLIENTS }, () => connect(port, "127.0.0.1"));
  for (const client of clients) client.write("GET / HTTP/1.0\r\n\r\n");
  await new Promise(process.nextTick);
  return { server, acceptor, responses: Promise.all(clients.map((client) => text(client))) };
}

const ALL_SERVED = Array(CLIENTS).fill(expect.stringMatching(/served$/));

test("the whole backlog is accepted in one turn of the event loop", async () => {
  const { server, acceptor, responses } = await serverWithBacklog();
  await once(server, "connection");
  expect(acceptor.sockets.size).toBe(CLIENTS);
  expect(await responses).toEqual(ALL_SERVED);
  await acceptor.allClosed();
  expect(acceptor.sockets.size).toBe(0);
});

test("connections in the backlog are served, not reset, when the port closes", async () => {
  const { acceptor, responses } = await serverWithBacklog();
  acceptor.stopListening();
  expect(await responses).toEqual(ALL_SERVED);
});

test("a health probe does not wait behind a burst of requests", async () => {
  const server = await startTestServer((await scriptedEngine()).engine);
  onTestFinished(server.close);
  const port = Number(new URL(server.url).port);
  const order: string[] = [];
  const paths = [...Array(2 * CLIENTS).fill("/v1/models"), "/health"];
  await Promise.all(
    paths.map(async (path) => {
      const client = connect(port, "127.0.0.1");
      client.write(`GET ${path} HTTP/1.0\r\n\r\n`);
      expect(await text(client)).toMatch(/^HTTP\/1.1 200/);
      order.push(path);
    }),
  );
  expect(order.indexOf("/health")).toBeLessThan(CLIENTS);
});

test.each([true, false])(
  "through a drain, with keep-alive %s, every request gets a 200 or a 503",
  async (keepAlive) => {
    const server = await startTestServer((await scriptedEngine({ maxBatchSize: 64 })).engine);
    const outcomes = new Set<number | string>();
    let completed = 0;
    async function retryUntilRefused(stream: boolean) {
      const agent = new Agent({ keepAlive });
      for (let outcome: number | string = 200; typeof outcome === "number"; outcomes.add(outcome)) {
        const call = request(server.url + COMPLETIONS, { method: "POST", agent });
        try {
          const [response] = await once(call.end(JSON.stringify({ prompt: [1], stream })), "response");
          await text(response);
          outcome = response.statusCode;
          if (++completed === 2 * CLIENTS) server.drain();
        } catch (error) {
          outcome = error.code;
        }
      }
    }
    await Promise.all(Array.from({ length: CLIENTS }, (_, index) => retryUntilRefused(index % 2 === 0)));
    expect(outcomes).toEqual(new Set([200, 503, "ECONNREFUSED"]));
    expect(await server.stopped).toBeUndefined();
  },
);
