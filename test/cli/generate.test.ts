import { once } from "node:events";
import { cpSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { tinyModel } from "../support/tiny-model.ts";
import { Shell } from "./support.ts";

const model = tinyModel("llama3");
const SIX_TOKENS = ["--max-tokens", "6", "--ignore-eos"];

test("one prompt prints just its text, through the chat template unless --raw", async () => {
  const shell = new Shell();
  const chat = await shell.run("generate", model, "Hello", ...SIX_TOKENS, "--json", "chat.json");
  await shell.run("generate", model, "Hello", ...SIX_TOKENS, "--json", "raw.json", "--raw");
  const [result] = shell.json("chat.json");
  expect(chat).toMatchObject({ status: 0, stdout: `${result.text}\n` });
  expect(Object.keys(result)).toEqual(["text", "tokenIds", "finishReason"]);
  expect([result.tokenIds.length, result.finishReason]).toEqual([6, "length"]);
  expect(shell.json("raw.json")[0].tokenIds).not.toEqual(result.tokenIds);
});

test("a schema from a file binds the answer, and one that is refused runs nothing", async () => {
  const shell = new Shell();
  writeFileSync(shell.path("schema.json"), `\ufeff{\r\n"enum": ["é"]\r\n}\r\n`);
  expect(await shell.run("generate", model, "Hi", "--json-schema", "schema.json")).toMatchObject({
    status: 0,
    stdout: '"é"\n',
  });
  const refused = '{"not": {"type": "null"}}';
  const { status, stdout, stderr } = await shell.run("generate", model, "Hi", "--json-schema", refused);
  expect([status, stdout]).toEqual([2, ""]);
  expect(stderr).toContain("The output format is refused: at #, the keyword not cannot be enforced");
});

test("a schema may come from a pipe", async () => {
  const pipe = `mkfifo schema && { echo '{"const": 7}' > schema & }`;
  const { ended } = new Shell().start(["generate", model, "Hi", "--json-schema", "schema"], pipe);
  expect(await ended).toMatchObject({ status: 0, stdout: "7\n" });
});

test("a bad prompt fails alone, and the settings reach the others", async () => {
  const shell = new Shell();
  const flags = [...SIX_TOKENS, "--logit-bias", "70=100", "--logprobs", "2", "--json", "out.json"];
  const { status, stdout, stderr } = await shell.run("generate", model, "One", "", "Three", ...flags);
  const [first, second, third] = shell.json("out.json");
  expect(status).toBe(1);
  expect(stderr).toContain("Prompt 2 failed: The prompt is empty");
  expect(stdout).toBe(`[1] ${first.text}\n\n[2] \n\n[3] ${third.text}\n`);
  expect(second.finishReason).toBe("error");
  expect(third.tokenIds).toEqual([70, 70, 70, 70, 70, 70]);
  expect(third.logprobs[0].top).toHaveLength(2);
});

test("a model with no chat template continues the text, with a notice", async () => {
  const shell = new Shell();
  cpSync(model, shell.path("base"), { recursive: true });
  writeFileSync(shell.path("base/tokenizer_config.json"), "{}");
  const { status, stderr } = await shell.run("generate", "base", "Hello", ...SIX_TOKENS, "--top-p", "0.5");
  expect(status).toBe(0);
  expect(stderr).toMatch(/--top-p has no effect while --temperature is 0.*\n.*no chat template/);
});

test("a prompt before a hub id is told apart from a missing folder", async () => {
  expect(await new Shell().run("generate", "Why is the sky blue?", "owner/name")).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("The model comes first: llmbench generate owner/name PROMPT"),
  });
});

test("a reader that leaves ends it quietly", async () => {
  const { child, ended } = new Shell().start(["generate", model, "Hello", "--ignore-eos", "--log-level", "warning"]);
  child.stdout.destroy();
  expect(await ended).toMatchObject({ status: 0, stderr: "" });
});

test("Ctrl-C saves the text so far", async () => {
  const shell = new Shell();
  const prompts = Array.from({ length: 2000 }, (_, at) => `Prompt ${at}`);
  const { child, ended } = shell.start([
    "generate",
    model,
    ...prompts,
    "--ignore-eos",
    "--max-batch-size",
    "1",
    "--json",
    "out.json",
  ]);
  await once(child.stdout, "data");
  child.kill("SIGINT");
  expect((await ended).status).toBe(130);
  const results = shell.json("out.json");
  expect(results[0].tokenIds.length).toBeGreaterThan(0);
  expect(results[1999]).toMatchObject({ finishReason: "aborted", tokenIds: [] });
});

test("beams print best first, and the JSON has each with its score", async () => {
  const shell = new Shell();
  const flags = ["--beam-width", "3", "-n", "2", "--length-penalty", "0", "--logprobs", "0", "--json", "out.json"];
  const { status, stdout } = await shell.run("generate", model, "One", "Two", ...SIX_TOKENS, ...flags);
  const [[a, b], [c, d]] = shell.json("out.json").map(({ choices }) => choices);
  expect({ status, stdout }).toEqual({
    status: 0,
    stdout: `[1.1] ${a.text}\n\n[1.2] ${b.text}\n\n[2.1] ${c.text}\n\n[2.2] ${d.text}\n`,
  });
  expect(a.score).toBeGreaterThan(b.score);
  expect(a.score).toBeCloseTo(a.logprobs.reduce((sum, { logprob }) => sum + logprob, 0));
});

test("words, the end id and an embedding table reach the engine", async () => {
  const shell = new Shell();
  writeFileSync(shell.path("table.json"), `\ufeff${JSON.stringify([Array(64).fill(0.5)])}`);
  const flags = ["--raw", "--bias-word", "z=200", "--bias-word", "==100", "--bad-word", "zz", "--logprobs", "0"];
  await shell.run("generate", model, "Hi", ...flags, ...SIX_TOKENS, "--json", "plain.json");
  const [plain] = shell.json("plain.json");
  expect(plain.text).toBe("z=z=z=");
  const more = ["--end-id", `${plain.tokenIds[1]}`, "--prompt-embedding-table", "table.json", "--json", "more.json"];
  expect(await shell.run("generate", model, "Hi", ...flags, ...more)).toMatchObject({ status: 0, stdout: "z\n" });
  expect(shell.json("more.json")[0].logprobs[0]).not.toEqual(plain.logprobs[0]);
});

test("controls that contradict each other are refused by their flags' names", async () => {
  expect(await new Shell().run("generate", model, "Hi", "--beam-width", "2", "-n", "3")).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("-n is 3, but --beam-width is 2"),
  });
});

test.each(["model.safetensors", "config.json"])(
  "%s as an embedding table is refused in a line of text",
  async (file) => {
    const run = await new Shell().run("generate", model, "Hi", "--prompt-embedding-table", `${model}/${file}`);
    expect(run.status).toBe(2);
    expect(run.stderr.replace(model, "")).toMatch(/^error: --prompt-embedding-table .*must be \P{Cc}{20,200}\n$/u);
  },
);
