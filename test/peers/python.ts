import { execFileSync } from "node:child_process";
import { existsSync } from "node:fs";
import { packagePath } from "../../src/paths.ts";

/** A Python with scripts/requirements.txt installed: LLMBENCH_PYTHON, or else the one in `.venv`, made on first use. */
export function ensurePython(): string {
  if (process.env.LLMBENCH_PYTHON) return process.env.LLMBENCH_PYTHON;
  const python = packagePath(".venv/bin/python");
  if (!existsSync(python)) execFileSync("python3", ["-m", "venv", packagePath(".venv")], { stdio: "inherit" });
  const install = ["-m", "pip", "install", "--quiet", "-r", packagePath("scripts/requirements.txt")];
  execFileSync(python, install, { stdio: "inherit" });
  return python;
}
