import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import type { Report } from "../../src/bench/report/report.ts";
import { packagePath } from "../../src/paths.ts";
import { runPeer } from "../../test/peers/run.ts";
import { run } from "../run.ts";

export const BIN = packagePath("bin/llmbench.js");

export interface Load {
  url: string;
  model: string;
  /** A hub id. */
  tokenizer: string;
  /** The other tools are run on the first two only. */
  route: "chat/completions" | "completions" | "responses" | "messages";
  /** Each request has one synthetic image of this size, such as `512x512`. */
  imageSize?: string;
  streams: number;
  requests: number;
  inputTokens: number;
  outputTokens: number;
  /** The streams' starts are spread evenly over this long. */
  staggerS?: number;
}

/** Times are in milliseconds. */
export interface Measured {
  completed: number;
  /** Why requests failed, where the tool says. */
  errors?: string[];
  ttftP50: number;
  ttftP99: number;
  tpotP50: number;
  outputTokensPerS: number;
  /** Only ours judges its own run. */
  own?: StressResult;
}

export type StressResult = Report & { peakMemoryBytes: number };
type Arguments = (string | number)[][];

/** Gives `work` a folder, and gives the JSON file that it left there. */
async function jsonFrom(file: string, work: (folder: string) => unknown) {
  const folder = mkdtempSync(join(tmpdir(), "llmbench-"));
  try {
    await work(folder);
    return JSON.parse(readFileSync(join(folder, file), "utf8"));
  } finally {
    rmSync(folder, { recursive: true });
  }
}

export function stress(...args: Arguments): Promise<StressResult> {
  return jsonFrom("run.json", (folder) => {
    const files = ["--no-save", "--json", join(folder, "run.json"), "--csv", join(folder, "run.csv")];
    run(process.execPath, [BIN, "stress", ...args.flat(), ...files]);
  });
}

function peer(name: "vllm" | "guidellm" | "aiperf", file: string, args: Arguments) {
  // GuideLLM would start ten workers, however few the cores.
  const env = { GUIDELLM__MAX_WORKER_PROCESSES: `${availableParallelism()}` };
  return jsonFrom(file, (cwd) =>
    runPeer(name, name === "vllm" ? "python" : name, args.flat().map(String), { cwd, env }),
  );
}

async function llmbench({ url, route, streams, requests, inputTokens, outputTokens, staggerS = 0, imageSize }: Load) {
  const images = imageSize ? `,images=1,image-size=${imageSize}` : "";
  const own = await stress(
    ["--url", `${url}/v1/${route}`, "--dataset", `random:in=${inputTokens},out=${outputTokens}${images}`],
    ["-c", streams, "-n", requests, "--stagger", staggerS, "--temperature", 0],
    // The other tools go on past failures too. Callers look at `completed`.
    ["--max-error-rate", 1],
  );
  return {
    completed: own.requests.completed,
    errors: own.requests.failed > 0 ? own.findings.map(({ message }) => message) : [],
    ttftP50: own.ttftMs?.p50 as number,
    ttftP99: own.ttftMs?.p99 as number,
    tpotP50: own.tpotMs?.p50 as number,
    outputTokensPerS: own.outputTokensPerS as number,
    own,
  };
}

/** The others have no stagger, so they get the constant rate that comes to the same. */
const rateOf = ({ streams, staggerS }: Load) => staggerS && streams / staggerS;

async function vllm(load: Load): Promise<Measured> {
  const rate = rateOf(load);
  const result = await peer("vllm", "run.json", [
    [packagePath("test/peers/vllm_bench.py"), "--base-url", load.url, "--endpoint", `/v1/${load.route}`],
    ["--backend", load.route === "completions" ? "openai" : "openai-chat", "--model", load.model],
    ["--tokenizer", load.tokenizer, "--random-input-len", load.inputTokens, "--random-output-len", load.outputTokens],
    ["--num-prompts", load.requests, "--max-concurrency", load.streams, "--ignore-eos", "--disable-tqdm"],
    // With one seed its prompts would be in the server's cache from the second round on.
    ["--temperature", 0, "--seed", Date.now() % 2 ** 31, "--save-result", "--result-filename", "run.json"],
    ["--save-detailed"],
    // With "inf" for constant gaps, its result file is not JSON.
    rate ? ["--request-rate", rate, "--burstiness", 1e6] : [],
  ]);
  return {
    completed: result.completed,
    // Each is a Python traceback, whose last line names the cause.
    errors: result.errors.filter(Boolean).map((error: string) => error.trim().split("\n").at(-1)),
    ttftP50: result.median_ttft_ms,
    ttftP99: result.p99_ttft_ms,
    tpotP50: result.median_tpot_ms,
    outputTokensPerS: result.output_throughput,
  };
}

async function guidellm(load: Load): Promise<Measured> {
  const { url, route, streams, inputTokens, outputTokens } = load;
  const rate = rateOf(load);
  const { benchmarks } = await peer("guidellm", "benchmarks.json", [
    ["run", "--backend", `kind=openai_http,target=${url},request_format=/v1/${route}`, "--disable-progress"],
    ["--tokenizer", `kind=huggingface_auto,model=${load.tokenizer}`],
    ["--data", `kind=synthetic_text,prompt_tokens=${inputTokens},output_tokens=${outputTokens}`],
    [
      "--profile",
      rate ? `kind=constant,rate=${rate},max_concurrency=${streams}` : `kind=concurrent,streams=${streams}`,
    ],
    ["--constraint", `kind=max_requests,count=${load.requests}`],
  ]);
  const { metrics } = benchmarks[0];
  return {
    completed: metrics.request_totals.successful,
    ttftP50: metrics.time_to_first_token_ms.successful.median,
    ttftP99: metrics.time_to_first_token_ms.successful.percentiles.p99,
    // Its own TPOT has TTFT in it. Its ITL, like AIPerf's, is the others' TPOT.
    tpotP50: metrics.inter_token_latency_ms.successful.median,
    outputTokensPerS: metrics.output_tokens_per_second.successful.mean,
  };
}

async function aiperf(load: Load): Promise<Measured> {
  const rate = rateOf(load);
  const result = await peer("aiperf", "profile_export_aiperf.json", [
    ["profile", "--url", load.url, "--model", load.model, "--tokenizer", load.tokenizer, "--streaming"],
    ["--endpoint-type", load.route === "completions" ? "completions" : "chat", "--use-server-token-count"],
    ["--isl", load.inputTokens, "--osl", load.outputTokens, "--request-count", load.requests],
    ["--concurrency", load.streams, "--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none"],
    ["--artifact-dir", "."],
    rate ? ["--request-rate", rate, "--request-rate-mode", "constant"] : [],
  ]);
  return {
    completed: result.request_count.avg,
    ttftP50: result.time_to_first_token.p50,
    ttftP99: result.time_to_first_token.p99,
    tpotP50: result.inter_token_latency.p50,
    outputTokensPerS: result.output_token_throughput.avg,
  };
}

export const TOOLS = { llmbench, vllm, guidellm, aiperf } satisfies Record<string, (load: Load) => Promise<Measured>>;
export type ToolName = keyof typeof TOOLS;
