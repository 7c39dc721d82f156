// biome-ignore-all lint/suspicious/noTemplateCurlyInString: ${NAME} is the file's own syntax.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Command } from "commander";
import { afterEach, expect, test, vi } from "vitest";
import { Mistakes } from "../../../src/bench/experiment/document.ts";
import { readText } from "../../../src/bench/experiment/file.ts";
import { planExperiment } from "../../../src/bench/run/experiment-plan.ts";
import type { Monitor } from "../../../src/bench/run/monitor.ts";
import { createFlagTable } from "../../../src/cli/flags/experiment.ts";
import { addStressCommand } from "../../../src/cli/stress.ts";
import { packagePath } from "../../../src/paths.ts";
import { scratchFolder } from "../support.ts";

const flags = createFlagTable(["csv"]);
const monitor = { onProgress() {}, warn() {} } as unknown as Monitor;
const ONE_SERVER = "servers: [{ url: 'http://127.0.0.1:1' }]\n";
afterEach(() => vi.unstubAllEnvs());

function plan(text: string) {
  return planExperiment({ text, identity: "", flags, mistakes: new Mistakes("e.yaml"), onSecrets() {} }, monitor);
}

const listCells = async (text: string) => (await plan(text)).servers.flatMap(({ cells }) => cells);

function writeFile(name: string, content: string | Buffer): string {
  const path = join(scratchFolder(), name);
  writeFileSync(path, content);
  return path;
}

test("writes out servers x workloads x loads, with every argument as written", async () => {
  vi.stubEnv("SOME_KEY", "sk-{seqs}");
  const { servers, objective } = await plan(`
slo: { ttft: 500, e2e: 10s }
percentile: 95
servers:
  - label: vllm-{seqs}
    command: [vllm, 1.10, "{eager}", --port, "{port}", "--seqs={seqs}", '{"a":1}', "\${SOME_KEY}", "$\${HOME}"]
    env: { A: "\${UNSET_VARIABLE:-4}" }
    matrix: { seqs: [64, 256], eager: [[--enforce-eager, x], []] }
    start-timeout: 2m
workloads:
  - { label: chat, dataset: "random:in=512,out=128" }
loads:
  - { concurrency: [1, 8], num-prompts: 64 }`);
  expect(objective).toEqual({ slo: { ttftMs: 500, e2eMs: 10_000 }, percentile: "p95" });
  expect(servers.map(({ label }) => label)).toEqual([
    "vllm-64 eager=--enforce-eager x",
    "vllm-64 eager=none",
    "vllm-256 eager=--enforce-eager x",
    "vllm-256 eager=none",
  ]);
  expect(servers[0].launch).toMatchObject({
    command: [
      "vllm",
      "1.10",
      "--enforce-eager",
      "x",
      "--port",
      "{port}",
      "--seqs=64",
      '{"a":1}',
      "sk-{seqs}",
      "${HOME}",
    ],
    env: { A: "4" },
    startTimeoutMs: 120_000,
  });
  expect(servers[3].shown).toContain("vllm 1.10 --port {port} --seqs=256");
  expect(servers[3].cells).toMatchObject([
    { workload: "chat", load: "concurrency 1", options: { concurrency: 1, numPrompts: 64 } },
    { workload: "chat", load: "concurrency 8", options: { concurrency: 8, dataset: "random:in=512,out=128" } },
  ]);
});

test("reads switches, repeated flags, JSON, defaults and merged anchors", async () => {
  const cells = await listCells(`
x-common: &common { stream: false, no-ignore-eos: true, cache-bust: true, seed: 1 }
max-tokens: 5
header: { X-Team: a }
${ONE_SERVER}workloads:
  - <<: *common
    seed: 2
    max-tokens: 7
    header: ["X-Run: b"]
    stop: [a, b]
    prompt: Dear {name}
    matrix: { p: [0.1] }
    extra-body: { min_p: "{p}", nested: { list: [1, null] } }`);
  expect(cells).toHaveLength(1);
  expect(cells[0].options).toMatchObject({
    stream: false,
    ignoreEos: false,
    cacheBust: true,
    seed: 2,
    maxTokens: 7,
    header: ["X-Team: a", "X-Run: b"],
    stop: ["a", "b"],
    prompt: "Dear {name}",
    extraBody: '{"min_p":0.1,"nested":{"list":[1,null]}}',
  });
});

test("every flag of stress is a key, or is refused with a reason", () => {
  const program = new Command();
  addStressCommand(program);
  const names = program.commands[0].options.map((option) => option.name()).filter((name) => name !== "label");
  expect(names.filter((name) => flags.find(name))).toContain("burstiness");
  expect(names.filter((name) => !flags.find(name) && flags.explainUnknown(name, []).includes("not a key"))).toEqual([]);
});

test("lists every mistake at once, each at its line", async () => {
  const prompts = writeFile("p.jsonl", '{"prompt":"one"}\n{"prompt":"two"}\n');
  const lines: [string, string?][] = [
    ["sl0: ttft:500", "Did you mean slo?"],
    ["csv: x.csv", "csv goes on the command line"],
    ["servers:"],
    ["  - label: a-{seq}", "{seq} is not in this entry's matrix. Did you mean seqs?"],
    ['    command: [x, --port, {port}, "{seqs}"]', "put the value in quotes"],
    ["    matrix: { seqs: [1, 2], unused: [3] }", "unused changes nothing"],
    ["  - url: ftp://x", '"url" must be an http'],
    ["    apiKey: sk-literal", "Did you mean api-key?"],
    ["  - command: vllm serve", "it must be a list"],
    ["  - command: [vllm, serve]", "must take the port"],
    ["  - url: http://a/${UNSET_VARIABLE}", "UNSET_VARIABLE is not set"],
    ["  - { model: m }", "either a url or a command"],
    ["workloads:"],
    ["  - { dataset: missing.jsonl }", "Can't read the dataset missing.jsonl"],
    ["  - { label: s, stream: maybe }", "must be true or false"],
    ["  - { label: t, slo: 'ttft:3' }", "Move it to the top"],
    [`  - { label: few, dataset: ${prompts}, seed: 4 }`],
    ["  - { label: few }", 'Two workloads are named "few"'],
    ["loads:"],
    ["  - { concurency: 8 }", "Did you mean concurrency?"],
    ["  - { concurrency: [1, 0] }", "a whole number of at least 1"],
    ["  - { concurrency: 2, num-prompts: 5 }", "asks for 5 prompts"],
    ["  - { concurrency: 3, seed: 3 }", "seed is also set at line 17"],
    ["  - { concurrency: 4, arrival: gamma }", 'Add "rate"'],
    ["  - { rate: 3, stagger: 1, num-prompts: 1 }", '"stagger" cannot be used with "rate"'],
    ["  - { rate: [] }", "empty list"],
  ];
  const error = await plan(lines.map(([line]) => line).join("\n")).catch((refusal) => refusal);
  const found = error.message.split("\n").slice(1);
  const wanted = lines.flatMap(([, words], at) => (words ? { start: `e.yaml:${at + 1}: `, words } : []));
  expect(
    wanted.filter(({ start, words }) => !found.some((each) => each.startsWith(start) && each.includes(words))),
  ).toEqual([]);
  expect(error.message).not.toContain("sk-literal");
});

test.for([
  ["", /:1: An experiment file has the keys/],
  ["servers:\n  - url: a\n\turl: b", /:3: This is not valid YAML: Tabs/],
  ["servers:\n  - { url: ${URL} }", /:2: .*Put quotes around/],
  [`${ONE_SERVER}${ONE_SERVER}`, /:2: servers is given twice/],
  [`${ONE_SERVER}---\n${ONE_SERVER}`, /:2: .*holds one experiment/],
  ["title:\u00a0a\nservers: []", /:1: .*no-break space/],
  ["servers: &s [*s]", /:1: An alias has no anchor/],
  [`${ONE_SERVER}loads: [{ concurrency: [1, 1] }]`, /:2: .*A list has a value twice/],
  [`${ONE_SERVER}workloads: [{ dataset: random:in=5,out=4 }]`, /:2: Inside { }, a comma ends a value/],
] as const)("refuses %j", async ([text, message]) => {
  await expect(plan(text)).rejects.toThrow(message);
});

test("refuses too many runs before it writes them out, however aliases spell them", async () => {
  const ten = "x-ten: &ten [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]\n";
  const names = [..."abcdefghijkl"];
  const server = `servers: [{ url: "${names.map((name) => `{${name}}`).join("")}", matrix: { ${names.map((name) => `${name}: *ten`)} } }]`;
  await expect(plan(ten + server)).rejects.toThrow(
    ":2: The experiment has 1,000,000,000,000 runs, and the limit is 2,000",
  );
  await expect(plan(`${ONE_SERVER}runs: 1001\nloads: [{ rate: [1, 2] }]`)).rejects.toThrow(
    ":2: The experiment has 2,002",
  );
  const doubling = names.map((name, at) => `x-${name}: &${name} [${Array(9).fill(`*${names[at - 1] ?? "ten"}`)}]\n`);
  await expect(plan(ten + doubling.join("") + ONE_SERVER)).rejects.toThrow("The aliases expand to more than");
});

test("stops at 100 mistakes", async () => {
  const keys = Array.from({ length: 500 }, (_, at) => `${"k".repeat(120)}${at}: 1\n`);
  await expect(plan(ONE_SERVER + keys.join(""))).rejects.toThrow("e.yaml has at least 100 mistakes");
});

test("a cell's fingerprint follows what is measured, and nothing else", async () => {
  const dataset = writeFile("p.jsonl", '{"prompt":"one"}\n');
  const script = writeFile("serve.sh", "a");
  const take = async (more = "") => {
    const server = `{ command: [sh, ${script}, "{port}", "\${MODEL}", "\${HF_TOKEN}"], api-key: "\${OTHER}" }`;
    return (await listCells(`servers: [${server}]\ndataset: ${dataset}\n${more}`))[0].fingerprint;
  };
  vi.stubEnv("MODEL", "small").stubEnv("HF_TOKEN", "first-token").stubEnv("OTHER", "first-key");
  const first = await take();
  vi.stubEnv("HF_TOKEN", "second-token").stubEnv("OTHER", "second-key");
  expect(await take("slo: ttft:5\nruns: 3\nmax-error-rate: 0.1")).toBe(first);

  const prints = [first, await take("seed: 1")];
  vi.stubEnv("MODEL", "large");
  prints.push(await take());
  writeFileSync(dataset, '{"prompt":"two"}\n');
  prints.push(await take());
  writeFileSync(script, "b");
  prints.push(await take());
  expect(new Set(prints).size).toBe(5);
});

test.each([
  ["--config=FILE", "server.yaml"],
  ["--config, FILE", "server.json"],
  ["--model, FILE", "model.gguf"],
])("a run is made again when the file in %s changes", async (words, name) => {
  const [path, log] = [writeFile(name, "a"), writeFile("log.json", "a")];
  const text = `servers: [{ command: [serve, "{port}", ${words.replace("FILE", path)}, --log, ${log}] }]`;
  const take = async () => (await listCells(text))[0].fingerprint;
  const first = await take();
  writeFileSync(log, "changed");
  expect(await take()).toBe(first);
  writeFileSync(path, "changed");
  expect(await take()).not.toBe(first);
});

test("a variable is a secret unless it is plainly a setting or a path", async () => {
  const shown = { BASE_MODEL: "my/model", PROMPTS: writeFile("p.jsonl", ""), SEQS: "1024" };
  const hidden = { STAGING: "sk-abcdef", PIN_KEY: "1234", ACCOUNT: "12345678", MODEL: "https://me:pw@host/m" };
  const variables = Object.entries({ ...shown, ...hidden });
  for (const [name, value] of variables) vi.stubEnv(name, value);
  const text = `servers: [{ command: [serve, "{port}", ${variables.map(([name]) => `"\${${name}}"`)}] }]`;
  const onSecrets = vi.fn();
  await planExperiment({ text, identity: "", flags, mistakes: new Mistakes("e.yaml"), onSecrets }, monitor);
  expect(onSecrets).toHaveBeenCalledWith(Object.values(hidden));
});

test("reads a file as Windows saves it, and names the cause for UTF-16", async () => {
  const text = "\uFEFFservers:\r\n  - url: http://a\r\n";
  expect(await readText(writeFile("e.yaml", text))).toBe("servers:\n  - url: http://a\n");
  await expect(readText(writeFile("e.yaml", Buffer.from(text, "utf16le")))).rejects.toThrow("Save it as UTF-8");
});

test("the example has no mistake", async () => {
  // Its tokenizer would be downloaded.
  const text = readFileSync(packagePath("examples/cpu-servers.yaml"), "utf8").replace(/^ *tokenizer:.*$/m, "");
  expect((await plan(text)).servers.map(({ launch }) => launch?.command[0])).toEqual([
    "python3",
    "llama-server",
    "llmbench",
  ]);
});
