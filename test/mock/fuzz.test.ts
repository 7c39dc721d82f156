import { EventEmitter } from "node:events";
import { createServer } from "node:http";
import { Duplex } from "node:stream";
import { setImmediate } from "node:timers/promises";
import fc from "fast-check";
import { expect, test } from "vitest";
import { Connection } from "../../src/mock/connection.ts";
import { ApiError, parseRequest } from "../../src/mock/request.ts";
import { MOCK_DEFAULTS } from "../../src/mock/settings.ts";
import { cutAt } from "../bench/support.ts";
import { campaign, damagedBytes, damagedJson } from "../support/fuzz.ts";

function readByMock(pieces: Buffer[]) {
  const seen = { requests: [], isRefused: false };
  const write = (bytes) => (seen.isRefused ||= /^HTTP\/1.1 [45]/.test(`${bytes}`));
  const socket = Object.assign(new EventEmitter(), { write, end() {} });
  const timers = { arrival: () => 0, add: (task) => task.run() };
  new Connection(socket, timers, ({ method, path, body }, connection) => {
    seen.requests.push({ method, path, body });
    connection.finish();
  });
  for (const piece of pieces) socket.emit("data", piece);
  return seen;
}

async function readByNode(bytes: Buffer) {
  const seen = { requests: [], error: "" };
  const read = (request, response) => {
    const body = [];
    request.on("data", (piece) => body.push(piece));
    request.on("end", () => {
      seen.requests.push({ method: request.method, path: request.url, body: Buffer.concat(body).toString() });
      response.end();
    });
  };
  const server = createServer({ requireHostHeader: false }, read).on("checkExpectation", read);
  const socket = new Duplex({ read() {}, write: (_bytes, _encoding, done) => done() });
  server.on("clientError", ({ code }) => (seen.error ||= code)).emit("connection", socket);
  socket.push(bytes);
  await setImmediate();
  socket.destroy();
  return seen;
}

const request = fc
  .record({
    gap: fc.constantFrom("", "", "\r\n"),
    name: fc.constantFrom("Content-Length: ", "content-length:", "CONTENT-LENGTH:\t 0"),
    other: fc.constantFrom("", "Host: a:1\r\n", "X-Empty:\r\n", "Expect: 100-continue\r\n"),
    body: fc.string({ unit: fc.constantFrom("é", "🙂", "a", "\r\n", "{") }),
  })
  .map(
    ({ gap, name, other, body }) =>
      `${gap}POST /v1?a HTTP/1.1\r\n${name}${Buffer.byteLength(body)}\r\n${other}\r\n${body}`,
  );
const requests = fc.array(request, { minLength: 1, maxLength: 3 }).map((each) => Buffer.from(each.join("")));
const cuts = fc.array(fc.nat(200));

test("requests in a row, cut at any bytes, are read as node:http reads them", async () => {
  await fc.assert(
    fc.asyncProperty(requests, cuts, async (bytes, places) => {
      const { requests } = await readByNode(bytes);
      expect(requests).not.toEqual([]);
      expect(readByMock(cutAt(bytes, places))).toEqual({ requests, isRefused: false });
    }),
    campaign(50),
  );
});

test("a damaged request is read as node:http reads it, or refused, and never waited on", async () => {
  const lengths = fc
    .constantFrom("", "0x1", "1e0", "1.0", "+1", "-0", "1 1", "1\r\nContent-Length: 2", "1\r\nno colon")
    .map((length) => Buffer.from(`POST / HTTP/1.1\r\nContent-Length: ${length}\r\n\r\nab`));
  const damaged = fc.oneof({ arbitrary: requests.chain((bytes) => damagedBytes(bytes, 45)), weight: 8 }, lengths);
  await fc.assert(
    fc.asyncProperty(damaged, cuts, async (bytes, places) => {
      const [mock, node] = [readByMock(cutAt(bytes, places)), await readByNode(bytes)];
      const both = Math.min(mock.requests.length, node.requests.length);
      expect(mock.requests.slice(0, both)).toEqual(node.requests.slice(0, both));
      if (both < node.requests.length) expect(mock.isRefused).toBe(true);
      if (/CONTENT_LENGTH|HEADER_TOKEN/.test(node.error)) expect(mock.requests).toHaveLength(both);
    }),
    campaign(150),
  );
});

test("only the middle of a large image is left out, however the reads fall", () => {
  const letters = (length) => "bcdefghijklmnopqrstuvwxyz".repeat(length / 25);
  const [image, small] = [200_000, 40_000].map((length) => `data:image/png;base64,${letters(length)}`);
  const body = JSON.stringify({ text: letters(100_000), image, small });
  const bytes = Buffer.from(`POST / HTTP/1.1\r\ncontent-length: ${body.length}\r\n\r\n${body}`);
  const expected = body.replace(image, image.slice(0, 1023) + image.slice(-1024));
  for (const size of [1000, 3000, 33_333, 65_536, 150_000, 262_144]) {
    const reads = Array.from({ length: Math.ceil(bytes.length / size) }, (_, at) =>
      bytes.subarray(at * size, (at + 1) * size),
    );
    expect(readByMock(reads).requests[0].body === expected, `reads of ${size}`).toBe(true);
  }
});

test("lines that end in a bare line feed, as typed into a terminal, are refused", () => {
  expect(readByMock([Buffer.from("GET /health HTTP/1.1\n\n")])).toEqual({ requests: [], isRefused: true });
});

test("any body is an ask or a refusal", () => {
  const messages = [{ role: "user", content: [{ text: "a" }] }];
  const body = damagedJson({ model: "mock", messages, max_tokens: 1, stream: true, stream_options: { a: 1 } });
  fc.assert(
    fc.property(body, (text) => {
      try {
        return parseRequest(text, "chat", MOCK_DEFAULTS).tokens >= 1;
      } catch (error) {
        return error instanceof ApiError;
      }
    }),
    campaign(100),
  );
});
