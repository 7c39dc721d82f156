import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";

export const BIN = packagePath("bin/llmbench.js");
export const SAMPLE = packagePath("datasets/sample.json");

export interface Ended {
  status: number | null;
  stdout: string;
  stderr: string;
}

/** A user's folder, and the command line run in it. */
export class Shell {
  readonly folder = scratchFolder();

  constructor(readonly env: NodeJS.ProcessEnv = {}) {}

  /** `before` is a shell command that sets a limit for it. */
  start(args: string[], before?: string): { child: ChildProcessWithoutNullStreams; ended: Promise<Ended> } {
    const limited = before ? ["sh", "-c", `${before} && exec "$@"`, "sh"] : [];
    const [program, ...rest] = [...limited, process.execPath, BIN, ...args];
    const child = spawn(program, rest, {
      cwd: this.folder,
      env: { ...process.env, HF_HUB_OFFLINE: "1", ...this.env },
    });
    onTestFinished(() => void child.kill("SIGKILL"));
    const output = { stdout: "", stderr: "" };
    for (const name of ["stdout", "stderr"] as const) {
      child[name].setEncoding("utf8").on("data", (text) => {
        output[name] += text;
      });
    }
    return { child, ended: once(child, "close").then(([status]) => ({ status, ...output })) };
  }

  run(...args: string[]): Promise<Ended> {
    return this.start(args).ended;
  }

  path(name: string): string {
    return join(this.folder, name);
  }

  lines(name: string): string[] {
    return readFileSync(this.path(name), "utf8").trimEnd().split("\n");
  }

  json(name: string) {
    return JSON.parse(readFileSync(this.path(name), "utf8"));
  }
}
