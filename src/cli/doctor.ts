import { existsSync } from "node:fs";
import { availableParallelism, cpus } from "node:os";
import { availableMemory } from "../engine/memory-plan.ts";
import { cacheFolder } from "../engine/models/hub/settings.ts";
import { checkToolchain } from "../engine/native/build.ts";
import { libraryPath } from "../engine/native/library-path.ts";
import { inspectToolchain } from "../engine/native/toolchain.ts";
import { messageOf } from "../errors.ts";

/** Throws what stands in the engine's way. It builds nothing. */
async function describeEngine(): Promise<string> {
  await checkToolchain();
  const library = libraryPath();
  const { loadAbi } = await import("../engine/native/abi.ts");
  if (!existsSync(library)) return "not built yet; the first command that loads a model builds it";
  return `${loadAbi(library).kernels()} kernels, in ${library}`;
}

/** Prints what is installed and what to mend. The status is 1 if the engine cannot run. */
export async function runDoctor(): Promise<number> {
  const tools = await inspectToolchain();
  const engine = await describeEngine().then(
    (state) => ({ state, problem: undefined }),
    (error: unknown) => ({ state: "cannot run", problem: messageOf(error) }),
  );
  const rows: [string, string][] = [
    ["Node", `${process.version} on ${process.platform} ${process.arch}`],
    ["Processor", `${cpus()[0]?.model.trim() ?? "unknown"}, ${availableParallelism()} threads`],
    ["Memory", `${(availableMemory() / 1e9).toFixed(1)} GB available`],
    ...tools.map(({ name, version }): [string, string] => [name, version ?? "not found"]),
    ["Engine", engine.state],
    ["Back ends", "cpu (this version has no CUDA back end)"],
    ["Model cache", cacheFolder()],
  ];
  for (const [name, value] of rows) console.log(`${name.padEnd(14)}${value}`);
  console.log(`\n${engine.problem ?? "Nothing to fix."}`);
  return engine.problem === undefined ? 0 : 1;
}
