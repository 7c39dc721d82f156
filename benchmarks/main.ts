// `npm run bench`: this machine's limits, then llmbench and llama.cpp on the same model and requests.
import { availableParallelism, cpus } from "node:os";
import { Command } from "commander";
import { median } from "simple-statistics";
import { openDataset } from "../src/bench/datasets/dataset.ts";
import { buildWorkload } from "../src/bench/workload/workload.ts";
import { integer } from "../src/cli/flags/values.ts";
import { prepareEngine } from "../src/engine/engine.ts";
import { openModel } from "../src/engine/models/open.ts";
import { messageOf } from "../src/errors.ts";
import { packagePath } from "../src/paths.ts";
import { CASES, note, type Setup } from "./cases.ts";
import { limitOf, measureMachine } from "./limits.ts";
import { measureLlamaCpp } from "./llama-cpp/compare.ts";
import { installLlamaCpp } from "./llama-cpp/install.ts";
import { measureCases, measureThroughput } from "./llmbench.ts";
import { measureScheduling } from "./scheduling.ts";
import { memoryLine, speedTable } from "./table.ts";

interface Flags extends Omit<Setup, "requests"> {
  numPrompts: number;
  peer: boolean;
}

async function sampleRequests({ model, dataset, numPrompts: count }: Flags): Promise<Setup["requests"]> {
  const prepared = await prepareEngine(model, {});
  try {
    const workload = await buildWorkload(await openDataset(dataset), { ...prepared, count });
    return Array.from({ length: workload.count }, (_, index) => workload.requestAt(index));
  } finally {
    await prepared.close();
  }
}

async function main(flags: Flags): Promise<void> {
  const setup = { ...flags, requests: await sampleRequests(flags) };
  const model = await openModel(flags.model);
  const { format } = await model.fetchWeights();
  const peer = flags.peer ? installLlamaCpp(model.name, model.tokenizerFolder as string) : undefined;

  note("Measuring the machine");
  const before = measureMachine(flags.threads);
  note("Measuring llmbench");
  const speeds = await measureCases(setup);
  const throughput = measureThroughput(setup);
  const scheduling = measureScheduling();
  // A shared machine's limits drift, so they are measured on both sides of our runs, and the higher counts.
  const after = measureMachine(flags.threads);
  const machine = {
    flops: Math.max(before.flops, after.flops),
    bytesPerS: Math.max(before.bytesPerS, after.bytesPerS),
  };
  const peerTrials = peer && (await measureLlamaCpp(peer, setup));

  const rows = [
    ...CASES.map((work, index) => ({
      name: work.name,
      limit: limitOf(work, model.spec, format, machine),
      ours: median(speeds[index] as number[]),
    })),
    { name: `${setup.requests.length} conversations`, ours: throughput.outputTokensPerS },
  ].map((row, index) => ({ ...row, peer: peerTrials?.[index] }));
  console.log(
    [
      `${model.name} in ${format}, on ${flags.threads} threads of ${cpus()[0]?.model.trim()}: ` +
        `${(machine.flops / 1e9).toFixed(0)} GFLOP/s, ${(machine.bytesPerS / 1e9).toFixed(1)} GB/s.`,
      speedTable(rows),
      `The conversations have ${throughput.tokens.input} prompt and ${throughput.tokens.output} output tokens.`,
      memoryLine(throughput),
      `Scheduling: ${scheduling.medianMs.toFixed(2)} ms a step at the median, ${scheduling.p99Ms.toFixed(2)} ms at p99.`,
    ].join("\n\n"),
  );
}

const flags = new Command("npm run bench --")
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--dataset <file>", "a ShareGPT file", packagePath("datasets/sample.json"))
  .option("-n, --num-prompts <n>", "conversations to sample", integer(1), 32)
  .option("--threads <n>", "for every engine", integer(1), availableParallelism())
  .option("--repeats <n>", "of each fixed case", integer(1), 5)
  .option("--no-peer", "leave llama.cpp out")
  .parse()
  .opts<Flags>();

await main(flags).catch((error: unknown) => {
  console.error(messageOf(error));
  process.exitCode = 1;
});
