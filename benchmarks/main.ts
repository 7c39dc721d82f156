// `npm run bench`: this machine's limits, then llmbench and llama.cpp on the same model and requests.
import { availableParallelism, cpus } from "node:os";
import { Command } from "commander";
import { integer } from "../src/cli/flags/values.ts";
import { openModel } from "../src/engine/models/open.ts";
import { messageOf } from "../src/errors.ts";
import { pipeline } from "../src/index.ts";
import { packagePath } from "../src/paths.ts";
import { CASES, type Case, note, type Setup } from "./cases.ts";
import { limitOf, type Machine, machineMeter } from "./limits.ts";
import { measurePeerCase } from "./llama-cpp/cases.ts";
import { installLlamaCpp } from "./llama-cpp/install.ts";
import { tryCase, tryConversations } from "./llama-cpp/search.ts";
import { fastest, type Trial } from "./llama-cpp/settings.ts";
import { measureCase, measureThroughput } from "./llmbench.ts";
import { sampleRequests } from "./requests.ts";
import { measureScheduling } from "./scheduling.ts";
import { machineLine, memoryLine, type Round, type SpeedRow, speedTable } from "./table.ts";

interface Flags extends Omit<Setup, "requests"> {
  numPrompts: number;
  rounds: number;
  peer: boolean;
}

async function main(flags: Flags): Promise<void> {
  const setup = { ...flags, requests: await sampleRequests(flags) };
  const model = await openModel(flags.model);
  const { format } = await model.fetchWeights();
  const peer = flags.peer ? installLlamaCpp(model.name, model.tokenizerFolder as string) : undefined;

  const measureMachine = machineMeter(flags.threads);
  const pipe = await pipeline(flags.model, { backend: "cpu", threads: flags.threads });
  await pipe.generate({ tokenIds: Array(256).fill(0) }, { maxTokens: 8, ignoreEos: true });

  // A shared machine's limits drift from minute to minute, so each round measures them beside both engines.
  const machines: Machine[] = [];
  const limitNow = (work: Case) => {
    const machine = measureMachine();
    machines.push(machine);
    return limitOf(work, model.spec, format, machine);
  };
  const rows: SpeedRow[] = [];
  const trials: Trial[] = [];
  for (const work of CASES) {
    const tried = peer && (await tryCase(peer, work, setup));
    const setting = tried && fastest(tried).setting;
    trials.push(...(tried ?? []));
    const rounds: Round[] = [];
    while (rounds.length < flags.rounds) {
      const before = limitNow(work);
      const ours = await measureCase(pipe, work);
      const limit = Math.max(before, limitNow(work));
      rounds.push({ limit, ours, theirs: peer && setting && measurePeerCase(peer, work, setting, setup) });
      note(`${work.name}: ${JSON.stringify(rounds.at(-1))}`);
    }
    rows.push({ name: work.name, rounds, setting });
  }
  await pipe.close();

  const served = peer && fastest(await tryConversations(peer, trials, setup));
  note("llmbench: conversations");
  const throughput = measureThroughput(setup);
  const rounds = [{ ours: throughput.outputTokensPerS, theirs: served?.tokensPerS }];
  rows.push({ name: `${setup.requests.length} conversations`, rounds, setting: served?.setting });
  const scheduling = measureScheduling();

  const paragraphs = [
    `${model.name} in ${format}, on ${flags.threads} threads of ${cpus()[0]?.model.trim()}: ${machineLine(machines)}`,
    speedTable(rows),
    `The conversations have ${throughput.tokens.input} prompt and ${throughput.tokens.output} output tokens.`,
    memoryLine(throughput),
    `Scheduling: ${scheduling.medianMs.toFixed(2)} ms a step at the median, ${scheduling.p99Ms.toFixed(2)} ms at p99.`,
  ];
  console.log(paragraphs.join("\n\n"));
}

const flags = new Command("npm run bench --")
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--dataset <file>", "a ShareGPT file", packagePath("datasets/sample.json"))
  .option("-n, --num-prompts <n>", "conversations to sample", integer(1), 32)
  .option("--threads <n>", "for every engine", integer(1), availableParallelism())
  .option("--rounds <n>", "of each fixed case", integer(1), 5)
  .option("--no-peer", "leave llama.cpp out")
  .parse()
  .opts<Flags>();

await main(flags).catch((error: unknown) => {
  console.error(messageOf(error));
  process.exitCode = 1;
});
