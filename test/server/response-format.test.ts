import { afterAll, expect, test } from "vitest";
import { CHAT, COMPLETIONS, readEvents, tinyServer, user } from "./support.ts";

const server = await tinyServer();
afterAll(server.close);

const schema = { type: "object", properties: { ok: { type: "boolean" } }, required: ["ok"] };
const FITS_SCHEMA = /^\{\s*"ok": ?(true|false)\s*\}$/;
const grammar = 'root ::= "a" [0-9]{2}';
const CHAT_BODY = { messages: user("Hi"), seed: 1, max_tokens: 100 };

test.each([
  [{ response_format: { type: "json_schema", json_schema: { name: "a", strict: true, schema } } }, FITS_SCHEMA],
  [{ response_format: { type: "json_object", schema } }, FITS_SCHEMA],
  [{ response_format: { type: "json_object" } }, /^\{/],
  [{ structured_outputs: { json: schema, regex: null, disable_any_whitespace: false } }, FITS_SCHEMA],
  [{ structured_outputs: { json_object: true } }, /^\{/],
  [{ structured_outputs: { regex: "a\\d\\d" }, response_format: { type: "text" } }, /^a\d\d$/],
  [{ structured_outputs: { choice: ["yes", "no"] } }, /^(yes|no)$/],
  [{ structured_outputs: { grammar } }, /^a\d\d$/],
  [{ guided_json: JSON.stringify(schema) }, FITS_SCHEMA],
  [{ guided_regex: "a\\d\\d" }, /^a\d\d$/],
  [{ guided_choice: ["yes", "no"] }, /^(yes|no)$/],
  [{ guided_grammar: grammar }, /^a\d\d$/],
])("%j binds a chat and a streamed completion", async (fields, expected) => {
  const { choices } = await (await server.post(CHAT, { ...CHAT_BODY, ...fields })).json();
  expect(choices[0].message.content).toMatch(expected);
  const body = { prompt: "Hi", seed: 1, max_tokens: 100, stream: true, ...fields };
  const events = await readEvents(await server.post(COMPLETIONS, body));
  expect(events.map((event) => event.choices?.[0].text ?? "").join("")).toMatch(expected);
});

test.each([
  ["response_format.type", { response_format: { type: "xml" } }, "text, json_object or json_schema"],
  ["response_format.json_schema.schema", { response_format: { type: "json_schema" } }, "is missing"],
  ["response_format", { response_format: { type: "json_object" }, use_beam_search: true, n: 2 }, "beam search"],
  ["guided_json", { guided_json: { type: "array", uniqueItems: true } }, "the keyword uniqueItems cannot be enforced"],
  ["guided_json", { guided_json: "{" }, "is not valid JSON"],
  ["guided_choice", { guided_choice: [] }, "at least one string"],
  ["guided_regex", { guided_regex: "a", response_format: { type: "json_object" } }, "both give a format"],
  ["structured_outputs.regex", { structured_outputs: { regex: "(" } }, "invalid regular expression"],
  ["structured_outputs.whitespace_pattern", { structured_outputs: { whitespace_pattern: " " } }, "not supported"],
  ["responseFormat", { responseFormat: { type: "json_object" } }, "calls it response_format"],
])("a bad %s is a 400 that names it", async (param, fields, words) => {
  const response = await server.post(CHAT, { ...CHAT_BODY, ...fields });
  expect(response.status).toBe(400);
  expect((await response.json()).error).toMatchObject({ param, message: expect.stringContaining(words) });
});
