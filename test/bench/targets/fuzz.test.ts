import { once } from "node:events";
import { request } from "node:http";
import { createServer } from "node:net";
import { setImmediate } from "node:timers/promises";
import fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { campaign, damagedBytes, damagedJson } from "../../support/fuzz.ts";
import { cutAt } from "../support.ts";
import { chatWith, DONE, delta, event, scriptedServer } from "./scripted-server.ts";

const TEXTS = ["é🙂", "one", "two", "三四"];
const BODY = Buffer.from(TEXTS.map((content) => delta({ content })).join("") + DONE);

function chunked(pieces: Buffer[], extension: string, trailer: string): Buffer {
  const chunks = pieces.flatMap((piece) => [`${piece.length.toString(16)}${extension}\r\n`, piece, "\r\n"]);
  const parts = ["Transfer-Encoding: chunked\r\n\r\n", ...chunks, `0\r\n${trailer}\r\n`];
  return Buffer.concat(parts.map((part) => Buffer.from(part)));
}

const cuts = fc.array(fc.nat(500), { maxLength: 8 });
const framed = fc.oneof(
  fc.constantFrom(`Content-Length: ${BODY.length}\r\n\r\n`, "\r\n").map((head) => Buffer.from(head + BODY)),
  fc
    .tuple(cuts, fc.constantFrom("", ";a=b"), fc.constantFrom("", "A: b\r\n"))
    .map(([places, ...rest]) => chunked(cutAt(BODY, places), ...rest)),
);
const responses = fc
  .tuple(fc.constantFrom("", "HTTP/1.1 103 Early Hints\r\nLink: <a>\r\n\r\n"), framed)
  .map(([hints, rest]) => Buffer.concat([Buffer.from(`${hints}HTTP/1.1 200 OK\r\n`), rest]));

/** It answers each connection with the pieces given last, and closes it. */
async function rawServer() {
  let pieces: Buffer[] = [];
  const server = createServer({ noDelay: true }, (socket) => {
    socket.on("error", () => {});
    socket.once("data", async () => {
      for (const piece of pieces) {
        await new Promise((resolve) => socket.write(piece, resolve));
        await setImmediate();
      }
      socket.end();
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close());
  const url = `http://127.0.0.1:${server.address().port}`;
  return {
    async ours(given: Buffer[], keepAlive: boolean) {
      pieces = given;
      const send = await chatWith(url, { endpoint: { keepAlive }, timeoutMs: 20_000 });
      return send().finally(send.close);
    },
    /** As much of a good response's body as node:http reads. */
    nodes(bytes: Buffer): Promise<string> {
      pieces = [bytes];
      const body: Buffer[] = [];
      return new Promise((resolve) => {
        const done = () => resolve(Buffer.concat(body).toString());
        const sent = request(url, { agent: false }, (response) => {
          response.on("data", (piece) => response.statusCode < 300 && body.push(piece)).on("close", done);
        });
        sent.on("error", () => {}).on("close", () => sent.res || done());
        sent.end();
      });
    },
  };
}

test("a response in any framing, cut at any bytes, gives its text", async () => {
  const { ours } = await rawServer();
  await fc.assert(
    fc.asyncProperty(responses, cuts, fc.boolean(), async (bytes, places, keepAlive) => {
      const reply = await ours(cutAt(bytes, places), keepAlive);
      expect(reply).toMatchObject({ outcome: "completed", text: TEXTS.join(""), outputTokens: TEXTS.length });
    }),
    campaign(25),
  );
});

test("a damaged response ends at once, alike however it is cut, and completes where node:http reads it whole", async () => {
  const { ours, nodes } = await rawServer();
  const damaged = responses.chain((bytes) => damagedBytes(bytes, 60));
  const statuses = fc
    .tuple(fc.constantFrom(100, 101, 102, 199, 204, 205, 304, 999), framed)
    .map(([status, rest]) => Buffer.concat([Buffer.from(`HTTP/1.1 ${status} A\r\n`), rest]));
  const doubled = responses.map((bytes) => Buffer.concat([bytes, bytes]));
  const hostile = fc.oneof({ arbitrary: damaged, weight: 6 }, statuses, doubled);
  await fc.assert(
    fc.asyncProperty(hostile, cuts, fc.boolean(), async (bytes, places, keepAlive) => {
      const [whole, cut] = [await ours([bytes], keepAlive), await ours(cutAt(bytes, places), keepAlive)];
      expect([whole.error?.timedOut, cut.error?.timedOut]).toEqual([undefined, undefined]);
      expect([cut.outcome, cut.text]).toEqual([whole.outcome, whole.text]);
      if ((await nodes(bytes)) === BODY.toString())
        expect(whole).toMatchObject({ outcome: "completed", text: TEXTS.join("") });
    }),
    campaign(40),
  );
});

test("whatever an event holds, the counts are whole numbers and a failure has words", async () => {
  let events = "";
  const send = await chatWith((await scriptedServer((response) => response.end(events))).url);
  const said = { content: [{ text: "a" }], reasoning: "b", tool_calls: [{ function: { name: "c", arguments: "d" } }] };
  const usage = { prompt_tokens: 1, completion_tokens: 2, prompt_tokens_details: { cached_tokens: 1 } };
  const damaged = damagedJson({ choices: [{ delta: said, finish_reason: "stop" }], usage }, ["error", "timings"]);
  await fc.assert(
    fc.asyncProperty(damaged, async (json) => {
      events = event(json) + DONE;
      const { inputTokens, outputTokens, cachedTokens = 0, finishReason = "", error } = await send();
      for (const count of [inputTokens, outputTokens, cachedTokens]) expect(`${count}`).toMatch(/^\d+$/);
      expect([typeof finishReason, typeof (error?.message ?? "")]).toEqual(["string", "string"]);
      expect(error?.message ?? "").not.toContain("64 MB");
    }),
    campaign(60),
  );
});
