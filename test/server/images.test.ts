import { once } from "node:events";
import { createServer, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { pathToFileURL } from "node:url";
import { afterAll, beforeEach, expect, onTestFinished, test } from "vitest";
import { prepareEngine } from "../../src/engine/loader.ts";
import type { ChatMessage } from "../../src/index.ts";
import { LIMITS } from "../../src/server/limits.ts";
import { jsonLines } from "../../src/server/log.ts";
import type { ServerOptions } from "../../src/server/server.ts";
import { dataUrl, drawPng, imagePath, readImage } from "../support/images.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { CHAT, eventually, readEvents, startTestServer } from "./support.ts";

const PNG = readImage("rgb.png");

/** Serves images on loopback, and notes each path that it is asked for. */
async function startImageHost() {
  const seen: string[] = [];
  const stalled: ServerResponse[] = [];
  const host = createServer(({ url = "" }, response) => {
    const { pathname, searchParams } = new URL(url, "http://host");
    seen.push(pathname);
    if (pathname === "/image") response.end(PNG);
    else if (pathname === "/large") response.end(Buffer.concat([PNG], Number(searchParams.get("bytes"))));
    else if (pathname === "/redirect") response.writeHead(302, { location: searchParams.get("to") ?? url }).end();
    else if (pathname !== "/stall") response.writeHead(404).end("A secret");
    else {
      stalled.push(response);
      response.write(PNG.subarray(0, 100));
    }
  });
  await once(host.listen(0, "127.0.0.1"), "listening");
  afterAll(() => void host.close().closeAllConnections());
  const name = `127.0.0.1:${(host.address() as AddressInfo).port}`;
  return { name, url: `http://${name}`, seen, stalled };
}

const [listed, unlisted] = [await startImageHost(), await startImageHost()];
const prepared = await prepareEngine(tinyModel("idefics3"), { threads: 1, maxImages: 2, maxImagePixels: 1000 });
const engine = await prepared.start();
const server = await startTestServer(engine, { allowedMediaDomains: [listed.name] });
afterAll(() => server.close().then(prepared.close));
beforeEach(() => {
  for (const { seen, stalled } of [listed, unlisted]) seen.length = stalled.length = 0;
});

async function startOwnServer(options: Partial<ServerOptions>) {
  const own = await startTestServer(engine, options);
  onTestFinished(own.close);
  return own;
}

const chat = (...urls: unknown[]) =>
  [
    { role: "user", content: [...urls.map((url) => ({ type: "image_url", image_url: { url } })), "Hi"] },
  ] as ChatMessage[];
const body = (...urls: unknown[]) => ({ messages: chat(...urls), temperature: 0, max_tokens: 4, ignore_eos: true });

async function ask(to: typeof server, ...urls: unknown[]) {
  const response = await to.post(CHAT, body(...urls));
  return { status: response.status, ...(await response.json()) };
}

const refusal = (cause: string, status = 400) => ({ status, error: { message: expect.stringContaining(cause) } });

test("data URLs give the library's answer, and usage and /tokenize count the images", async () => {
  const files = ["rgb.png", "exif-6.jpg"];
  const urls = files.map((name) => dataUrl(readImage(name)));
  const prompt = { messages: chat(...files.map(imagePath)) };
  const [{ tokenIds, promptTokens }] = await engine.generate(prompt, { maxTokens: 4, ignoreEos: true });
  const answer = await (await server.post(CHAT, { ...body(...urls), return_token_ids: true })).json();
  expect(answer).toMatchObject({ choices: [{ token_ids: tokenIds }], usage: { prompt_tokens: promptTokens } });
  expect(promptTokens).toBeGreaterThan((await engine.countTokens({ messages: chat() })) + 20);
  expect(await engine.countTokens(prompt)).toBe(promptTokens);
  const { tokens } = await (await server.post("/tokenize", { messages: chat(...urls) })).json();
  expect(tokens).toEqual(answer.prompt_token_ids);
});

test("/tokenize limits a chat's text, and does not count a data URL as text", async () => {
  const tokenize = async (messages: unknown) => (await server.post("/tokenize", { messages })).json();
  const padded = dataUrl(Buffer.concat([PNG, Buffer.alloc(LIMITS.tokenizedText)]));
  expect(await tokenize(chat(padded))).toEqual(await tokenize(chat(dataUrl(PNG))));
  const content = [{ type: "text", text: "a".repeat(LIMITS.tokenizedText) }];
  expect((await tokenize([{ role: "user", content }])).error.message).toMatch(/^messages has .* limit is 1000000/);
});

test("the engine's limits are named as flags", async () => {
  expect(await ask(server, ...Array(3).fill(dataUrl(PNG)))).toMatchObject(refusal("raise the server's --max-images."));
  expect(await ask(server, dataUrl(await drawPng(40, 26)))).toMatchObject(refusal("the server's --max-image-pixels."));
});

test("no spelling of a local file is read, on any route", async () => {
  const path = imagePath("rgb.png");
  const parts = [path, pathToFileURL(path).href, "test/fixtures/images/rgb.png"].flatMap((url) => [
    { type: "image_url", image_url: { url } },
    { type: "input_image", image_url: url },
    { type: "image", path: url },
  ]);
  for (const route of [CHAT, "/tokenize"]) {
    for (const part of parts) {
      const response = await server.post(route, { messages: [{ role: "user", content: [part] }] });
      expect({ status: response.status, ...(await response.json()) }).toMatchObject(refusal("reads no local files"));
    }
  }
});

test("damage that shows only in decoding is a 400, streamed or not, and fails that request alone", async () => {
  const cut = dataUrl(PNG.subarray(0, 300));
  const [streamed, whole, good] = await Promise.all([
    server.post(CHAT, { ...body(cut), stream: true }),
    ask(server, dataUrl(PNG), cut),
    server.post(CHAT, { ...body(dataUrl(PNG)), stream: true }),
  ]);
  expect(streamed.status).toBe(400);
  expect(whole).toMatchObject(refusal("is a corrupt or truncated PNG file"));
  expect(whole.error.param).toBe("messages[0].content[1]");
  expect((await readEvents(good)).at(-2).choices[0].finish_reason).toBe("length");
  await server.reaches({ running: 0, waiting: 0, heldBlocks: 0 });
});

test.each(["image_url", "images", "multi_modal_data"])("an image in %s is refused, and not left out", async (field) => {
  const response = await server.post("/v1/completions", { prompt: "Hi", max_tokens: 1, [field]: dataUrl(PNG) });
  expect([response.status, await response.json()]).toMatchObject([400, { error: { param: field } }]);
});

test("by default no host is contacted", async () => {
  const own = await startOwnServer({});
  expect(await ask(own, `${listed.url}/image`)).toMatchObject(refusal("--allowed-media-domains does not list"));
  expect(listed.seen).toEqual([]);
});

test("a listed host's image is fetched once, through its redirects", async () => {
  const { choices } = await ask(server, dataUrl(PNG));
  expect(await ask(server, `${listed.url}/redirect?to=/image`)).toMatchObject({ status: 200, choices });
  expect(listed.seen).toEqual(["/redirect", "/image"]);
  const anyPort = await startOwnServer({ allowedMediaDomains: ["127.0.0.1"] });
  expect(await ask(anyPort, `${unlisted.url}/image`)).toMatchObject({ status: 200, choices });
});

test.each([
  ["another port", `${unlisted.url}/image`, `is on ${unlisted.name}`],
  ["a listed name as the login", `http://${listed.name}@${unlisted.name}/image`, `is on ${unlisted.name}`],
  ["a redirect to another host", `${listed.url}/redirect?to=${unlisted.url}/image`, `redirects to ${unlisted.name}`],
  ["a redirect to a file", `${listed.url}/redirect?to=${pathToFileURL(imagePath("rgb.png"))}`, "other than an http(s)"],
  ["endless redirects", `${listed.url}/redirect`, "more than 5 redirects"],
  ["a missing image", `${listed.url}/none`, `could not be fetched: ${listed.name} answered 404.`],
])("%s is refused", async (_, url, cause) => {
  expect(await ask(server, url)).toMatchObject(refusal(cause));
  expect(unlisted.seen).toEqual([]);
});

test("downloads are limited for each request and for all together, and a request gives its share back", async () => {
  const large = (bytes: number) => `${listed.url}/large?bytes=${bytes}`;
  expect(await ask(server, large(2 ** 20), large(31.5 * 2 ** 20))).toMatchObject(refusal("above the limit of 32 MiB"));
  const own = await startOwnServer({ allowedMediaDomains: [listed.name], bodyBudgetBytes: 100_000 });
  expect(await ask(own, large(60_000), large(60_000))).toMatchObject(refusal("that downloads may take", 429));
  for (const _ of [1, 2]) expect(await ask(own, large(60_000))).toMatchObject({ status: 200 });
});

test("a stalled download times out", async () => {
  const own = await startOwnServer({ allowedMediaDomains: [listed.name], mediaTimeoutMs: 50 });
  expect(await ask(own, `${listed.url}/stall`)).toMatchObject(refusal("it took over 0.05 s"));
});

test("a stalled download delays no other request, and ends when its client leaves", async () => {
  const own = await startOwnServer({ allowedMediaDomains: [listed.name], mediaTimeoutMs: 1e6 });
  const client = new AbortController();
  own.post(CHAT, body(`${listed.url}/stall`), { signal: client.signal }).catch(() => {});
  await eventually(() => expect(listed.stalled).toHaveLength(1));
  expect(await ask(own, `${listed.url}/image`)).toMatchObject({ status: 200 });
  client.abort();
  await once(listed.stalled[0], "close");
});

test("a logged prompt has only the start of its images", () => {
  const lines: string[] = [];
  const out = { writableLength: 0, write: (line: string) => lines.push(line) };
  jsonLines(out as never, () => true)("info", "request", { prompts: [{ messages: chat(dataUrl(PNG)) }] });
  expect(JSON.parse(lines[0]).prompts).toEqual([{ messages: chat(`${dataUrl(PNG).slice(0, 64)}…`) }]);
});
