// `npm run bench:quantized`: 8-bit and 4-bit weights beside our own 16 bits, and beside llama.cpp's Q8_0 and Q4_0.
import { availableParallelism, cpus } from "node:os";
import { Command } from "commander";
import { median } from "simple-statistics";
import { integer } from "../src/cli/flags/values.ts";
import { openModel } from "../src/engine/models/open.ts";
import { flagName } from "../src/engine/options.ts";
import { type PipelineOptions, pipeline } from "../src/index.ts";
import { packagePath } from "../src/paths.ts";
import { CASES, type Case, note, type Setup } from "./cases.ts";
import { measurePeerCase } from "./llama-cpp/cases.ts";
import { installLlamaCpp, type LlamaCpp } from "./llama-cpp/install.ts";
import { measureServer } from "./llama-cpp/server.ts";
import { describeSetting, fastest, type Setting } from "./llama-cpp/settings.ts";
import { measureCase, measureThroughput } from "./llmbench.ts";
import { sampleRequests } from "./requests.ts";

interface Entrant {
  name: string;
  /** Gives a function that measures one round. */
  prepare(work: Case): () => number | Promise<number>;
  conversations(): number | Promise<number>;
}

/** Speed does not depend on the weights' values, so random ones stand in for a 4-bit release of the model. */
const FOUR_BITS = { modelFormat: "awq", dummyWeights: true } as const;
const OURS: [string, PipelineOptions][] = [
  ["16 bits", {}],
  ["int8", { quantize: "int8" }],
  ["4 bits", FOUR_BITS],
  ["4 bits, int8 head", { ...FOUR_BITS, quantize: "int8" }],
];

async function ours(name: string, options: PipelineOptions, setup: Setup): Promise<Entrant> {
  const pipe = await pipeline(setup.model, { ...options, backend: "cpu", threads: setup.threads });
  await pipe.generate({ tokenIds: Array(256).fill(0) }, { maxTokens: 8, ignoreEos: true });
  const flags = Object.entries(options).flatMap(([key, value]) => [
    flagName(key),
    ...(value === true ? [] : [`${value}`]),
  ]);
  return {
    name,
    prepare: (work) => () => measureCase(pipe, work),
    conversations: () => measureThroughput(setup, flags).outputTokensPerS,
  };
}

function theirs(peer: LlamaCpp, format: "q8_0" | "q4_0", setup: Setup): Entrant {
  let best: Setting = { format, flashAttention: "on" };
  return {
    name: `llama.cpp ${format.toUpperCase()}`,
    prepare(work) {
      const settings = (["on", "off"] as const).map((flashAttention) => ({ format, flashAttention }));
      const { setting } = fastest(
        settings.map((each) => ({ setting: each, tokensPerS: measurePeerCase(peer, work, each, setup) })),
      );
      note(`${work.name}: llama.cpp is fastest with ${describeSetting(setting)}`);
      best = setting;
      return () => measurePeerCase(peer, work, setting, setup);
    },
    async conversations() {
      const speeds = [];
      for (const unified of [false, true]) speeds.push(await measureServer(peer, { ...best, unified }, setup));
      return Math.max(...speeds);
    },
  };
}

const flags = new Command("npm run bench:quantized --")
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--dataset <file>", "a ShareGPT file", packagePath("datasets/sample.json"))
  .option("-n, --num-prompts <n>", "conversations to sample", integer(1), 32)
  .option("--threads <n>", "for every engine", integer(1), availableParallelism())
  .option("--rounds <n>", "of each fixed case", integer(1), 3)
  .option("--no-peer", "leave llama.cpp out")
  .parse()
  .opts<Omit<Setup, "requests"> & { numPrompts: number; rounds: number; peer: boolean }>();

const setup = { ...flags, requests: await sampleRequests(flags) };
const entrants: Entrant[] = [];
for (const [name, options] of OURS) entrants.push(await ours(name, options, setup));
if (flags.peer) {
  const model = await openModel(flags.model);
  const peer = installLlamaCpp(model.name, model.tokenizerFolder as string);
  entrants.push(theirs(peer, "q8_0", setup), theirs(peer, "q4_0", setup));
}

const printRow = (cells: string[]) => console.log(`| ${cells.join(" | ")} |`);
console.log(`${flags.model} on ${flags.threads} threads of ${cpus()[0]?.model.trim()}, in tokens a second.\n`);
printRow(["Work", ...entrants.map(({ name }) => name)]);
printRow(["---", ...entrants.map(() => "---")]);
for (const work of CASES) {
  // Each round goes through all of the entrants, so that the machine's drift reaches them alike.
  const columns = entrants.map((entrant) => ({ measure: entrant.prepare(work), speeds: [] as number[] }));
  for (let round = 0; round < flags.rounds; round++) {
    for (const { measure, speeds } of columns) speeds.push(await measure());
  }
  printRow([work.name, ...columns.map(({ speeds }) => median(speeds).toFixed(0))]);
}
const served = [];
for (const entrant of entrants) served.push((await entrant.conversations()).toFixed(0));
printRow([`${setup.requests.length} conversations`, ...served]);
