import { expect, test } from "vitest";
import { findAndCheck } from "../../../src/bench/targets/check.ts";
import { InputError } from "../../../src/errors.ts";
import { endpointAt, GENERATION, GOOD_STREAM, oneRequest, scriptedServer } from "./scripted-server.ts";

const listOf = (...models) => JSON.stringify({ data: models });

/** Each route gives a body, a status and a body, or a function of the request that gives either. */
function serving(routes) {
  return scriptedServer((response, request) => {
    const route = routes[request.url] ?? [404, "No such route"];
    const given = typeof route === "function" ? route(request) : route;
    const [status, body] = Array.isArray(given) ? given : [200, given];
    response.writeHead(status).end(body);
  });
}

const USUAL = {
  "/v1/models": listOf({ id: "m", owned_by: "vllm", max_model_len: 2048 }),
  "/version": '{"version":"0.9.1"}',
  "/v1/chat/completions": GOOD_STREAM,
  "/v1/completions": GOOD_STREAM,
};

function find(url, { endpoint = {}, generation = {}, ...search } = {}) {
  const all = { endpoint: endpointAt(url, endpoint), generation: { ...GENERATION, ...generation }, ...search };
  return findAndCheck(all, 60_000, oneRequest);
}

test.each([
  ["", {}, "/v1/chat/completions"],
  ["/", { prefersText: true }, "/v1/completions"],
  ["/v1/", {}, "/v1/chat/completions"],
  ["/v1/models", {}, "/v1/chat/completions"],
  ["/v1", { protocol: "openai-completions" }, "/v1/completions"],
  ["/v1/completions", {}, "/v1/completions"],
  ["/v1/chat/completions", { prefersText: true }, "/v1/chat/completions"],
])("the URL %j with %j leads to %s, and one request checks it", async (path, search, route) => {
  const { url, requests } = await serving(USUAL);
  const { remote, notices } = await find(url + path, search);
  const found = { url: url + route, model: "m", software: "vllm", contextTokens: 2048, metricsUrl: `${url}/metrics` };
  expect(remote.server).toMatchObject({ ...found, version: "0.9.1" });
  expect(notices).toEqual([]);
  expect(requests.filter(({ body }) => body).map((request) => request.url)).toEqual([route]);
});

test("a gateway's own base and query are kept", async () => {
  const { url } = await serving({
    "/api/v3/models?a=1": listOf({ id: "m" }),
    "/api/v3/chat/completions?a=1": GOOD_STREAM,
  });
  expect((await find(`${url}/api/v3?a=1`)).remote.server.url).toBe(`${url}/api/v3/chat/completions?a=1`);
});

test("a server that lists no models is tried without one", async () => {
  const { url, requests } = await serving({ "/v1/completions": GOOD_STREAM });
  expect((await find(url)).remote.server.protocol).toBe("openai-completions");
  expect(requests.at(-1).body).not.toHaveProperty("model");
});

test("a model with no chat template gets completions", async () => {
  const { url } = await serving({ ...USUAL, "/v1/chat/completions": [400, "You must provide a chat template"] });
  expect((await find(url)).remote.server.protocol).toBe("openai-completions");
});

test.each([400, 403, 404, 422, 429])(
  "where the completions route that we chose answers %d, chat is used",
  async (status) => {
    const { url } = await serving({
      ...USUAL,
      "/v1/completions": [status, "This operation does not work with this model"],
    });
    expect((await find(url, { prefersText: true })).remote.server.protocol).toBe("openai-chat");
  },
);

test("completions stay if the user chose them, or if there is no chat to turn to", async () => {
  const routes = { ...USUAL, "/v1/completions": [400, "Too long"] };
  const [both, raw] = [
    await serving(routes),
    await serving({ ...routes, "/v1/chat/completions": [400, "No chat template"] }),
  ];
  for (const [url, protocol] of [[`${both.url}/v1/completions`], [both.url, "openai-completions"], [raw.url]]) {
    const { remote, notices } = await find(url, { prefersText: true, protocol });
    expect([remote.server.protocol, notices]).toEqual(["openai-completions", [expect.stringContaining("Too long")]]);
  }
});

test.each([
  { id: "llama3:latest", owned_by: "library" },
  { id: "hf.co/someone/Model-GGUF:Q4_K_M", owned_by: "someone" },
])("Ollama's completions are not raw, so it gets chat unless asked: %j", async (model) => {
  const { url } = await serving({ ...USUAL, "/v1/models": listOf(model) });
  const found = async (protocol) => (await find(url, { prefersText: true, protocol })).remote.server;
  expect(await found(undefined)).toMatchObject({ software: "ollama", protocol: "openai-chat" });
  expect(await found("openai-completions")).toMatchObject({ protocol: "openai-completions" });
});

test("every request has a User-Agent, which the user may replace", async () => {
  for (const [headers, agent] of [
    [{}, /^llmbench\/\d/],
    [{ "user-agent": "mine" }, /^mine$/],
  ]) {
    const { url, requests } = await serving(USUAL);
    await find(url, { endpoint: { headers } });
    expect(requests.map((each) => each.headers["user-agent"])).toEqual(Array(3).fill(expect.stringMatching(agent)));
  }
});

test("fields that a strict server refuses are left out, with a notice", async () => {
  const strict = ({ body }) => {
    const name = ["ignore_eos", "max_tokens"].find((each) => each in body);
    return name ? [400, `Unsupported parameter: ${name}`] : GOOD_STREAM;
  };
  const { url, requests } = await serving({ ...USUAL, "/v1/chat/completions": strict });
  expect((await find(url)).notices).toEqual([
    expect.stringContaining("ignore_eos"),
    expect.stringContaining("max_tokens"),
  ]);
  expect(requests.at(-1).body.max_completion_tokens).toBe(4);
});

test("a check that fails for the server's own reasons is only a notice", async () => {
  const { url } = await serving({ ...USUAL, "/v1/chat/completions": [500, "Out of memory"] });
  expect((await find(url)).notices).toEqual([expect.stringContaining("Out of memory")]);
});

const echo = ({ headers }) => [401, `Bad key ${headers.authorization?.slice(7)}`];
const key = { endpoint: { headers: { authorization: "Bearer sk-secret" } } };

test.each([
  ["several models", { "/v1/models": listOf({ id: "a" }, { id: "b" }) }, {}, /--model:\n {2}a\n {2}b/],
  ["an unknown model", { "/v1/models": listOf({ id: "a" }) }, { endpoint: { model: "x" } }, /lists no x, only: a/],
  ["no key", { "/v1/models": echo }, {}, /401: Bad key.*--api-key or LLMBENCH_API_KEY. OPENAI_API_KEY is sent only/s],
  ["a wrong key, at the list", { "/v1/models": echo }, key, /Bad key \[hidden\]\nCheck the API key/],
  ["a wrong key, at the check", { ...USUAL, "/v1/chat/completions": echo }, key, /Bad key \[hidden\]\n/],
  ["some other server", {}, {}, /http-404.*No such route.*Check --url/s],
  [
    "a flag that the dialect ignores",
    { "/v1/models": listOf({ id: "m", owned_by: "library" }) },
    { generation: { topK: 5 } },
    /ollama.*--top-k/,
  ],
])("%s is refused", async (_, routes, search, message) => {
  const error = await find((await serving(routes)).url, search).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(InputError);
  expect(error.message).toMatch(message);
});
