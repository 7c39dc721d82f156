// `npm run bench`: llmbench beside its peers and this machine's limits, on the same model, requests and cores.
import { existsSync, writeFileSync } from "node:fs";
import { availableParallelism, cpus } from "node:os";
import { Argument, Command, Option } from "commander";
import { integer } from "../src/cli/flags/values.ts";
import { openModel } from "../src/engine/models/open.ts";
import { messageOf } from "../src/errors.ts";
import { packagePath } from "../src/paths.ts";
import { runPeer } from "../test/peers/run.ts";
import { type Engine, type Setting, skipSettings } from "./engines/engine.ts";
import { llamaCpp } from "./engines/llama-cpp.ts";
import { llmbench } from "./engines/llmbench.ts";
import { openVino, transformers, vllm } from "./engines/python.ts";
import { outputPath } from "./output.ts";
import { conversations } from "./sections/conversations.ts";
import { family } from "./sections/families.ts";
import { fastgen } from "./sections/fastgen.ts";
import { fixed, larger, long } from "./sections/fixed.ts";
import { formats } from "./sections/formats.ts";
import { images } from "./sections/images.ts";
import { quantized } from "./sections/quantized.ts";
import { scale } from "./sections/scale.ts";
import type { Setup } from "./sections/section.ts";
import { servers } from "./sections/servers.ts";
import { speculation } from "./sections/speculation.ts";
import { start } from "./sections/start.ts";
import { tableText } from "./table.ts";

const FAMILIES = {
  qwen: family("Qwen3.5-0.8B"),
  gemma: family("Gemma-3-1B"),
  moe: family("DeepSeek-V2-Lite-4-layers"),
};
const SECTIONS = {
  fixed,
  conversations,
  long,
  larger,
  fastgen,
  start,
  servers,
  quantized,
  formats,
  speculation,
  scale,
  images,
  ...FAMILIES,
};
const PEERS = { "llama.cpp": llamaCpp, vllm, openvino: openVino, transformers };

interface Flags extends Omit<Setup, "subject" | "engines"> {
  model: string;
  threads: number;
  peers: (keyof typeof PEERS)[];
  options: Setting;
  plot?: string;
}

function parseSize(text: string) {
  const [width = "", height = ""] = text.split("x");
  return { width: integer(1)(width), height: integer(1)(height) };
}

function fail(error: unknown): void {
  console.error(messageOf(error));
  process.exitCode = 1;
}

async function main(sections: (keyof typeof SECTIONS)[], flags: Flags): Promise<void> {
  const model = await openModel(flags.model);
  await model.fetchCheckpoint();
  const subject = { name: model.name, folder: model.tokenizerFolder as string, threads: flags.threads };
  async function engines(of = subject): Promise<Engine[]> {
    const all = [llmbench(of, "llmbench", flags.options)];
    for (const name of flags.peer ? flags.peers : []) all.push(skipSettings(await PEERS[name](of), flags.skipSettings));
    return all;
  }
  console.log(`On ${flags.threads} threads of ${cpus()[0]?.model.trim()}.`);
  for (const name of sections) {
    // An hour's run goes on past a peer that fails in one section.
    try {
      const table = await SECTIONS[name]({ ...flags, subject, engines });
      writeFileSync(outputPath(`${name}.json`), JSON.stringify(table));
      console.log(`\n${tableText(table)}`);
    } catch (error) {
      fail(error);
    }
  }
  if (flags.plot) {
    const results = Object.keys(SECTIONS).map((name) => outputPath(`${name}.json`));
    const args = [packagePath("benchmarks/plot.py"), ...results.filter((file) => existsSync(file)), flags.plot];
    await runPeer("transformers", "python", args);
  }
}

const command = new Command("npm run bench --")
  .addArgument(new Argument("[sections...]").choices(Object.keys(SECTIONS)).default(["fixed", "conversations"]))
  .option("--model <model>", "a folder or hub id", "HuggingFaceTB/SmolLM2-135M-Instruct")
  .option("--dataset <file>", "a ShareGPT file", packagePath("datasets/sample.json"))
  .option("-n, --num-prompts <n>", "conversations to sample", integer(1), 32)
  .option("--threads <n>", "for every engine", integer(1), availableParallelism())
  .option("--rounds <n>", "of each fixed case", integer(1), 3)
  .option("--options <json>", "llmbench's, where it runs beside the peers", (text) => JSON.parse(text), {})
  .addOption(new Option("--peers <names...>").choices(Object.keys(PEERS)).default(Object.keys(PEERS)))
  .option("--no-peer", "leave them all out")
  .option("--skip-settings <values...>", "of the peers, such as bfloat16 where that is known to be slow", [])
  .option("--image-model <model>", "for the images section", "HuggingFaceTB/SmolVLM-256M-Instruct")
  .addOption(
    new Option("--image-size <WxH>", "SmolVLM cuts the default into 5 tiles, and a square into 17")
      .argParser(parseSize)
      .default(parseSize("1024x256"), "1024x256"),
  )
  .option("--num-images <n>", "sent at once", integer(1), 4)
  .option("--plot <file>", "draw the latest result of every section, as a PNG")
  .parse();

// Exiting ends the engines' processes, which have process groups of their own.
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => process.exit(130));
await main(command.processedArgs[0], command.opts()).catch(fail);
process.exit();
