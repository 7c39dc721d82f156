import type { MockOptions } from "../../src/mock/mock.ts";
import { mockServer } from "../mock/support.ts";
import { Shell } from "./support.ts";

export const FILES = ["--json", "run.json", "--records", "run.jsonl"];

/** Runs `stress` to its end. Flags in one string are split at spaces; those in a list are left as they are. */
export async function stress(url: string, ...flags: (string | string[])[]) {
  const shell = new Shell();
  const args = flags.flatMap((each) => (typeof each === "string" ? each.split(" ") : each));
  const ended = await shell.run("stress", "--url", url, ...FILES, ...args);
  return {
    ...ended,
    shell,
    get result() {
      return shell.json("run.json");
    },
    get records() {
      return recordsIn(shell);
    },
  };
}

/** In the workload's order. */
export function recordsIn(shell: Shell) {
  return shell
    .lines("run.jsonl")
    .map((line) => JSON.parse(line))
    .sort((a, b) => a.index - b.index);
}

/** A quick mock, with the bodies and headers of the requests for text that it got. The first is the check. */
export async function listeningMock(options: MockOptions = {}) {
  const asked = [];
  const onRequest = ({ method, body, headers }) => method === "POST" && asked.push({ ...JSON.parse(body), headers });
  const mock = await mockServer({ ttftMs: 1, gapMs: 0, ...options, onRequest });
  return { ...mock, asked, prompts: () => asked.map((body) => body.prompt ?? body.messages.at(-1).content) };
}

export const codesOf = ({ findings }) => findings.map(({ code }) => code);
