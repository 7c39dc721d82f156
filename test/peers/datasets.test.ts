import { execFileSync } from "node:child_process";
import { existsSync, readdirSync } from "node:fs";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { contentOf } from "../bench/dataset-support.ts";

const DATA = packagePath("../shared/data");
const PEER = packagePath("test/peers/datasets_peer.py");

test.for(["conversations", "layouts", "traces"])("real %s read as Python reads them", async (kind, { skip }) => {
  skip(!existsSync(`${DATA}/${kind}`), `${DATA}/${kind} is not here`);
  for (const path of readdirSync(`${DATA}/${kind}`).map((name) => `${DATA}/${kind}/${name}`)) {
    const theirs = JSON.parse(execFileSync("python3", [PEER, path], { encoding: "utf8", maxBuffer: 2 ** 26 }));
    const { file, conversations, arrivals } = await contentOf(path);
    const ours = [
      ...arrivals.map((each) => [expect.closeTo(each.timeMs, 2), each.inputTokens, each.outputTokens, each.blockIds]),
      ...conversations.map(({ history, turns }) => ({
        messages: [
          ...history.map(({ role, content }) => [role, content]),
          ...turns.flatMap(({ prompt, answer }) => [["user", prompt], ...(answer ? [["assistant", answer]] : [])]),
        ],
        limit: turns[0].outputTokens ?? null,
      })),
    ];
    expect.soft(theirs.usable.length, path).toBeGreaterThan(0);
    expect.soft(theirs, path).toEqual({ records: file.records, usable: ours });
  }
});
