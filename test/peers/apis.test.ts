import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { makesSuspect } from "../../src/bench/report/findings/findings.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { AGENT_MESSAGES, CHAT_PROTOCOLS, JSON_FORMAT, TOOLS, WEATHER } from "../bench/targets/apis-support.ts";
import { scriptedServer } from "../bench/targets/scripted-server.ts";
import { stress } from "../cli/stress-support.ts";
import { mockServer } from "../mock/support.ts";
import { peerProgram } from "./install.ts";
import { runPeer } from "./run.ts";
import { started } from "./serve.ts";

async function startVllm(model: string, flags: string): Promise<string> {
  const download = `from huggingface_hub import snapshot_download
print(snapshot_download("${model}", allow_patterns=["*.json", "*.txt", "model.safetensors"]))`;
  const folder = (await runPeer("vllm", "python", ["-c", download], { env: { HF_HUB_OFFLINE: "0" } })).trim();
  const args = `-m vllm.entrypoints.openai.api_server --enforce-eager --served-model-name ${model} ${flags}`.split(" ");
  return started([await peerProgram("vllm"), ...args, "--model", folder]);
}

function fileOf(records: object[]): string {
  const path = join(scratchFolder(), "requests.jsonl");
  writeFileSync(path, records.map((record) => JSON.stringify(record)).join("\n"));
  return path;
}

async function readCounters(url: string): Promise<number[]> {
  const page = await (await fetch(`${url}/metrics`)).text();
  return ["prompt", "generation"].map((name) =>
    Number(new RegExp(`^vllm:${name}_tokens_total\\S* (\\S+)`, "m").exec(page)[1]),
  );
}

/** Runs `stress`, and checks its counts against the growth of the server's own counters over the timed run. */
async function countedRun(url: string, flags: string) {
  // The initial check is over when the client first asks for the metrics.
  let before: number[];
  const relay = await scriptedServer(async (response) => {
    before ??= await readCounters(url);
    response.end(await (await fetch(`${url}/metrics`)).text());
  });
  const { status, stdout, stderr, result, records } = await stress(url, `-c 2 --metrics-url ${relay.url} ${flags}`);
  expect(status, stdout + stderr).toBe(0);
  const grown = (await readCounters(url)).map((count, at) => count - before[at]);
  expect([result.tokens.input, result.tokens.output], stdout).toEqual(grown);
  // A small model on a busy machine says nothing of the client's timing.
  const doubts = result.findings.filter(makesSuspect).map(({ code }) => code);
  expect(
    doubts.filter((code) => !["client-lag", "buffered-stream", "stall"].includes(code)),
    stdout,
  ).toEqual([]);
  expect(result.settings.version).toMatch(/^0\.\d+/);
  expect(records.every(({ requestId }) => requestId)).toBe(true);
  return records;
}

test("vLLM takes a chat dataset on each chat API, and counts the tokens that we do", {
  timeout: 1_800_000,
}, async () => {
  const flags =
    "--dtype float32 --max-model-len 1024 --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser hermes " +
    '--structured-outputs-config {"backend":"xgrammar","disable_any_whitespace":true}';
  const url = await startVllm("HuggingFaceTB/SmolLM2-135M-Instruct", flags);
  const question = [{ role: "user", content: "How is the weather in Oslo? Answer in JSON." }];
  // vLLM holds a call to its schema only if the tool is strict.
  const tools = TOOLS.map((tool) => ({ ...tool, function: { ...tool.function, strict: true } }));
  const forced = { tools, tool_choice: { type: "function", function: { name: "sky" } } };
  const file = fileOf([
    { messages: [{ role: "system", content: "Be brief. ".repeat(100) }, ...question], max_tokens: 16 },
    { messages: AGENT_MESSAGES, ...forced, max_tokens: 100 },
    { messages: question, response_format: JSON_FORMAT, max_tokens: 60 },
  ]);
  for (const protocol of CHAT_PROTOCOLS) {
    for (const more of ["", " --no-stream"]) {
      const [, call, json] = await countedRun(
        url,
        `--protocol ${protocol} --dataset ${file} --no-shuffle --temperature 0${more}`,
      );
      expect([call.toolCalls, json.jsonAnswers], protocol + more).toEqual(Array(2).fill({ matched: 1, mismatched: 0 }));
    }
    // The second prompt hits the cache, which Messages counts apart from the input.
    const [, second] = await countedRun(
      url,
      `--protocol ${protocol} -c 1 -n 2 --dataset random:in=16,out=16,prefix=200`,
    );
    expect(second.cachedTokens, protocol).toBeGreaterThan(100);
  }
});

test.each([
  [
    "sentence-transformers/all-MiniLM-L6-v2",
    "embeddings",
    { url: "/v1/embeddings", body: { input: ["a wide river", "a low hill"] } },
  ],
  [
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "rerank",
    { query: "water", documents: ["a wide river", "a low hill"], top_n: 1 },
  ],
])(
  "vLLM serves %s as %s, and counts the tokens that we do",
  { timeout: 1_800_000 },
  async (model, protocol, record) => {
    const url = await startVllm(model, "--runner pooling --dtype float32");
    const own = await countedRun(url, `--dataset ${fileOf([record])}`);
    const synthetic = await countedRun(
      url,
      `--protocol ${protocol} --dataset random:in=20 --inputs-per-request 8 -n 2`,
    );
    expect([...own, ...synthetic].map(({ inputs }) => inputs)).toEqual([2, 8, 8]);
  },
);

test("the OpenAI and Anthropic SDKs read the mock's answers", async () => {
  const { url } = await mockServer({ ttftMs: 0, gapMs: 0, reasoning: 2, apiKey: "key" });
  // vLLM's environment has both SDKs.
  const seen = await runPeer("vllm", "python", [
    packagePath("test/peers/mock-apis_peer.py"),
    url,
    JSON.stringify(WEATHER),
  ]);
  const json = { town: "Oslo", days: 1 };
  const call = ["sky", json, 8];
  expect(JSON.parse(seen)).toEqual({
    chat: call,
    responses: call,
    messages: call,
    json,
    thinking: " the the",
    embeddings: [384, 384],
  });
});
