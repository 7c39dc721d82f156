import { afterEach, expect, test, vi } from "vitest";
import { parseEndpoint, parseGeneration } from "../../../src/bench/run/endpoint.ts";
import { publicBody, redactor } from "../../../src/bench/targets/secrets.ts";

afterEach(() => vi.unstubAllEnvs());

// These only parse the URLs. Nothing is sent.
test.each([
  ["https://api.openai.com/v1", undefined, true],
  ["https://EU.api.openai.com:443", undefined, true],
  ["http://api.openai.com/v1", undefined, false],
  ["https://api.openai.com.example/v1", undefined, false],
  ["https://example.com/api.openai.com", undefined, false],
  ["localhost:8000", undefined, false],
  ["localhost:8000", "http://localhost:8000/v1", true],
  ["localhost:8001", "http://localhost:8000/v1", false],
  ["http://gateway.example", "https://gateway.example/v1", false],
  ["grpc://localhost:8001", "grpc://other:1", false],
])("OPENAI_API_KEY goes to %s under OPENAI_BASE_URL=%s: %s", (url, base, isSent) => {
  vi.stubEnv("OPENAI_API_KEY", "openai").stubEnv("OPENAI_BASE_URL", base);
  expect(parseEndpoint({ url }).headers).toEqual(isSent ? { authorization: "Bearer openai" } : {});
  expect(parseEndpoint({ url, apiKey: "own" }).headers).toEqual({ authorization: "Bearer own" });
});

const redact = (options, words) =>
  redactor({ endpoint: parseEndpoint({ url: "host", ...options }), generation: parseGeneration(options) })(words);

test.each([
  [
    { url: "http://ann:p%40ss%20w%C3%B6rd@host" },
    ["p@ss wörd", "ann:p@ss wörd", "p%40ss%20w%C3%B6rd", "p@ss wÃ¶rd", "p@ss w\\u00f6rd"],
  ],
  [
    { url: "host?sig=a%2fb%2Bc+d%7E&x=1" },
    ["a%2fb%2Bc+d%7E", "a/b+c d~", "a%2Fb%2Bc%20d~", "a%252fb%252Bc%2Bd%257E", "a\\/b+c d~"],
  ],
  [{ url: "host?bare-token" }, ["bare-token"]],
  [
    { header: ['Cookie: theme=x; session=abc%3D123; csrf="tok/en=="'] },
    ["abc%3D123", "abc=123", "tok/en==", "tok%2Fen%3D%3D"],
  ],
  [{ header: [`Authorization: Basic ${btoa("ann:hunter22")}`] }, ["hunter22", btoa("ann:hunter22")]],
  [
    { apiKey: 'k<e>y"&(1' },
    ["k&lt;e&gt;y&quot;&amp;(1", 'k\\u003ce\\u003ey\\"\\u0026(1', "k&#60;e&#x3E;y&#34;&#38;(1"],
  ],
  [{ apiKey: "a-b_c.".repeat(1000) }, ["a-b_c.".repeat(1000)]],
  [{ extraBody: '{"auth":{"api_key":"in the body"}}' }, ["in the body", "in+the+body"]],
  [{ extraBody: '{"api_keys":["first"],"extra_headers":{"X-Team":"Bearer second"}}' }, ["first", "second"]],
])("a secret is hidden however it is echoed: %#", (options, echoes) => {
  for (const echo of echoes) expect(redact(options, `Refused ${echo}, x=1`)).toBe("Refused [hidden], x=1");
});

test("a saved body lacks every string under a secret's name", () => {
  const plain = { stop_tokens: ["</s>"], max_tokens: null, author: "ann" };
  expect(publicBody({ ...plain, credentials: { user: "ann", pin: ["1234"], ttl: 5 }, api_keys: ["k"] })).toEqual({
    ...plain,
    credentials: { user: "[hidden]", pin: ["[hidden]"], ttl: 5 },
    api_keys: ["[hidden]"],
  });
});
