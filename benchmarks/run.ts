import { execFileSync } from "node:child_process";

/** Runs a program to its end and gives what it printed. If it fails, the error carries its stderr. */
export function run(command: string, args: (string | number)[]): string {
  return execFileSync(command, args.map(String), { encoding: "utf8", stdio: "pipe", maxBuffer: 2 ** 28 });
}
