import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { DefinitionAccumulator } from "../../src/bench/report/definitions.ts";
import { draws } from "../bench/simulated-runs.ts";
import { record, scratchFile } from "../bench/support.ts";
import { peerProgram } from "./install.ts";

/** Every case on which the tools differ: late sends, chunks of several tokens, one chunk, short answers, failures. */
function awkwardRun() {
  const { around, pick } = draws(1);
  return Array.from({ length: 203 }, (_, index) => {
    const dueMs = 20 * index;
    const sentMs = dueMs + around(3, 1);
    if (index % 101 === 0) {
      const error = { cause: "timeout", message: "" };
      return record({ index, dueMs, sentMs, endMs: sentMs + 4000, chunksMs: [], outcome: "failed", error });
    }
    const chunksMs = [sentMs + around(100, 0.5)];
    for (let left = pick(0, 1, 7, 60); left > 0; left--) chunksMs.push(chunksMs.at(-1) + around(15, 0.6));
    const outputTokens = chunksMs.length * pick(1, 1, 3);
    const short = { askedTokens: 500, outcome: "failed", error: { cause: "short-output", message: "" } };
    const ending = pick({}, {}, {}, {}, short, { askedTokens: 500 });
    const endMs = chunksMs.at(-1) + around(4, 0.5);
    return record({ index, dueMs, sentMs, endMs, chunksMs, outputTokens, askedTokens: outputTokens, ...ending });
  });
}

test.each(["vllm", "aiperf", "guidellm", "lmdeploy"] as const)("%s's own code gives the same metrics", async (tool) => {
  const records = awkwardRun();
  const file = scratchFile(records.map((each) => JSON.stringify(each)).join("\n"), "run.jsonl");
  const script = join(import.meta.dirname, "definitions_peer.py");
  const { stdout } = await promisify(execFile)(await peerProgram(tool), [script, tool, file]);
  const theirs = JSON.parse(stdout.trimEnd().split("\n").at(-1), (_, value) =>
    typeof value === "number" ? expect.closeTo(value, 4) : value,
  );
  const tally = new DefinitionAccumulator();
  for (const each of records) tally.add(each);
  expect(tally.metrics()[tool]).toEqual(theirs);
});
