import { execFile } from "node:child_process";
import { promisify } from "node:util";

export interface Tool {
  name: string;
  /** The first line of its `--version`; undefined if it cannot be used. */
  version: string | undefined;
  tried: string[];
}

const MAKE_COMMANDS = ["make", "gmake"];
const INSTALL =
  process.platform === "darwin"
    ? "`xcode-select --install && brew install cmake`"
    : "`sudo apt install cmake g++ make` or `sudo dnf install cmake gcc-c++ make`";

/** What a command prints, or undefined if it fails. */
export async function outputOf(command: string, flag: string): Promise<string | undefined> {
  return (await promisify(execFile)(command, [flag], { timeout: 20_000 }).catch(() => undefined))?.stdout;
}

/** The version of the first of these commands that runs. */
async function readVersion(commands: string[]): Promise<string | undefined> {
  for (const command of commands) {
    const output = await outputOf(command, "--version");
    if (output !== undefined) return output.split("\n")[0]?.trim();
  }
  return undefined;
}

async function findTool(name: string, tried: string[]): Promise<Tool> {
  return { name, version: await readVersion(tried), tried };
}

/** What is missing and how to get it, if anything is. */
export function toolchainProblem(tools: Tool[]): string | undefined {
  const missing = tools.filter(({ version }) => version === undefined);
  if (missing.length === 0) return undefined;
  return [
    ...missing.map(({ name, tried }) => `No ${name} was found (tried ${tried.join(", ")}).`),
    ...(process.env.CXX ? ["Point CXX at a C++17 compiler, or unset it."] : []),
    `Install what is missing, as with ${INSTALL}.`,
  ].join("\n");
}

/** CMake defaults to Make, so it must be told to use Ninja where there is only that. */
export async function chooseGenerator(): Promise<string | undefined> {
  return process.env.CMAKE_GENERATOR || ((await readVersion(MAKE_COMMANDS)) === undefined ? "Ninja" : undefined);
}

/** What building the native library takes, looked for as CMake would. */
export function inspectToolchain(): Promise<Tool[]> {
  // CXX may have flags, or a launcher such as ccache, after its first word.
  const chosen = process.env.CXX?.trim().split(/\s+/)[0];
  return Promise.all([
    findTool("CMake", ["cmake"]),
    findTool("C++ compiler", chosen ? [chosen] : ["c++", "g++", "clang++"]),
    findTool("Make or Ninja", process.env.CMAKE_GENERATOR === "Ninja" ? ["ninja"] : [...MAKE_COMMANDS, "ninja"]),
  ]);
}
