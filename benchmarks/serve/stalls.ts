// `npm run bench:stalls`: how long one extreme request delays everyone else. While each runs, another client polls
// /health without a pause, and the slowest poll is how long the thread that writes every stream was blocked.
import { Client } from "undici";
import { LIMITS } from "../../src/server/limits.ts";
import { spawnFastServer } from "./server-process.ts";

const COMPLETIONS = "/v1/completions";
const JSON_BYTES = 1000;
const TRITON = "/v2/models/ensemble/generate";

const ids = (length: number) => Array(length).fill(7);
const keyed = (length: number, name: (index: number) => string) =>
  Object.fromEntries(Array.from({ length }, (_, index) => [name(index), 1]));
const words = Array.from({ length: 1000 }, (_, index) => `${index}`);
const LOGPROBS = { prompt: "Hi", n: 11, max_tokens: 4000, ignore_eos: true, logprobs: 20 };
const CHAT_LOGPROBS = { ...LOGPROBS, messages: "Hi", logprobs: true, top_logprobs: 20 };
/** The prefix cache serves all but the first of these. */
const LONG_PROMPTS = { prompt: Array(400).fill(ids(4000)), max_tokens: 1 };

const INFER = "/v2/models/ensemble/infer";

/** A request in Triton's binary extension. Its JSON is padded to `JSON_BYTES`, and raw f16 values follow. */
function rawTableRequest(values: number): Buffer {
  const parameters = { binary_data_size: 2 * values };
  const inputs = [{ name: "prompt_embedding_table", datatype: "FP16", shape: [values], parameters }];
  const json = JSON.stringify({ inputs, parameters: { text_input: "Hi", max_tokens: 1 } });
  return Buffer.concat([Buffer.from(json.padEnd(JSON_BYTES)), Buffer.alloc(2 * values, 0x35)]);
}

const CASES: [name: string, path: string, body: () => object][] = [
  ["924,000 log-probabilities", COMPLETIONS, () => LOGPROBS],
  ["The same in a chat", "/v1/chat/completions", () => CHAT_LOGPROBS],
  [
    "The same streamed, from beams",
    "/v1/chat/completions",
    () => ({ ...CHAT_LOGPROBS, n: 44, max_tokens: 1000, use_beam_search: true, stream: true }),
  ],
  ["15 million token ids", COMPLETIONS, () => ({ prompt: ids(15e6) })],
  ["1.6 million token ids, echoed", COMPLETIONS, () => ({ ...LONG_PROMPTS, echo: true, return_token_ids: true })],
  ["The same streamed", COMPLETIONS, () => ({ ...LONG_PROMPTS, echo: true, return_token_ids: true, stream: true })],
  ["490,000 unknown fields", COMPLETIONS, () => ({ prompt: "Hi", ...keyed(490_000, (index) => `f${index}`) })],
  [
    "120,000 objects",
    COMPLETIONS,
    () => ({ prompt: "Hi", user: ids(120_000).map((_, index) => ({ [`f${index}`]: 1 })) }),
  ],
  ["131,072 logit biases", COMPLETIONS, () => ({ prompt: "Hi", logit_bias: keyed(LIMITS.logitBiases, String) })],
  [
    "500 logit biases for 1,024 prompts",
    COMPLETIONS,
    () => ({ prompt: Array(1024).fill([7]), max_tokens: 1, logit_bias: keyed(500, String) }),
  ],
  ["1.9 million bad words", COMPLETIONS, () => ({ prompt: "Hi", bad_words: Array(1.9e6).fill(1) })],
  ["300,000 characters of Chinese", COMPLETIONS, () => ({ prompt: "你是谁".repeat(100_000) })],
  ["30 MB of text", COMPLETIONS, () => ({ prompt: "你是谁".repeat(3_400_000) })],
  ["Tokenizing 1 million characters", "/tokenize", () => ({ prompt: "a b ".repeat(LIMITS.tokenizedText / 4) })],
  ["Naming 200,000 tokens", "/tokenize", () => ({ prompt: "1 2 ".repeat(49_000), return_token_strs: true })],
  ["Detokenizing 200,000 tokens", "/detokenize", () => ({ tokens: ids(LIMITS.detokenizedTokens) })],
  [
    "Triton: 250,000 log-probabilities",
    TRITON,
    () => ({ text_input: "Hi", num_return_sequences: 128, max_tokens: 1950, ignore_eos: true, return_log_probs: true }),
  ],
  [
    "Triton: 1.9 million embedding values",
    TRITON,
    () => ({ text_input: "Hi", max_tokens: 1, prompt_embedding_table: ids(1_920_000).fill(0.123456789) }),
  ],
  [
    "Triton: 1,000 words for 1,000 prompts",
    INFER,
    () => ({
      inputs: [{ name: "text_input", datatype: "BYTES", shape: [1000, 1], data: words }],
      parameters: { max_tokens: 1, bad_words: words },
    }),
  ],
  ["Triton: 8 million raw embedding values", INFER, () => rawTableRequest(LIMITS.embeddingValues)],
  ["MII: 1.9 million prompts", "/mii/fast", () => ({ prompts: Array(1.9e6).fill(1) })],
];

const filter = new RegExp(process.argv[2] ?? "", "i");
const server = await spawnFastServer();
const [heavy, probe] = [new Client(server.url), new Client(server.url)];

async function send(client: Client, path: string, body?: Buffer, headers = {}) {
  const sentMs = performance.now();
  const response = await client.request({ path, method: body ? "POST" : "GET", body, headers });
  let bytes = 0;
  for await (const chunk of response.body) bytes += chunk.length;
  return { status: response.statusCode, bytes, ms: performance.now() - sentMs };
}

console.log("| Request | Status | Response (MB) | Took (ms) | Longest stall (ms) |\n| --- | --- | --- | --- | --- |");
for (const [name, path, makeBody] of CASES.filter(([name]) => filter.test(name))) {
  const made = makeBody();
  const body = Buffer.isBuffer(made) ? made : Buffer.from(JSON.stringify(made));
  const headers = made === body ? { "inference-header-content-length": `${JSON_BYTES}` } : {};
  let finished = false;
  const response = send(heavy, path, body, headers).finally(() => {
    finished = true;
  });
  let stallMs = 0;
  while (!finished) stallMs = Math.max(stallMs, (await send(probe, "/health")).ms);
  const { status, bytes, ms } = await response;
  console.log(`| ${name} | ${status} | ${(bytes / 1e6).toFixed(1)} | ${ms.toFixed(0)} | ${stallMs.toFixed(0)} |`);
}
await Promise.all([heavy.destroy(), probe.destroy(), server.stop()]);
