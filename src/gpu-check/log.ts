import { appendFileSync, writeFileSync } from "node:fs";
import type { Stage, StageResult } from "./runner.ts";

/** A sanitizer can print millions of lines, and the log must stay small enough to copy off a remote machine. */
const MAX_STAGE_BYTES = 400_000;

/** The output of all stages, each line after its stage's name. Lines are written at once, so a kill loses none. */
export class CheckLog {
  readonly path: string;
  readonly #bytes = new Map<string, number>();

  constructor(path: string) {
    this.path = path;
    writeFileSync(path, "");
  }

  addLine({ name }: Stage, line: string): void {
    const before = this.#bytes.get(name) ?? 0;
    if (before > MAX_STAGE_BYTES) return;
    const text = `[${name}] ${line}\n`;
    const after = before + Buffer.byteLength(text);
    this.#bytes.set(name, after);
    appendFileSync(this.path, after > MAX_STAGE_BYTES ? `[${name}] (cut here; the result has the last lines)\n` : text);
  }

  addResult({ name }: Stage, { status, seconds, why = [] }: StageResult): void {
    appendFileSync(this.path, `[${name}] ${[`${status} after ${seconds} s`, ...why.slice(0, 1)].join(": ")}\n`);
  }
}
