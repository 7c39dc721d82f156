import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { openDataset } from "../../src/bench/datasets/dataset.ts";
import { buildWorkload } from "../../src/bench/workload/workload.ts";
import { seededRandom } from "../../src/random.ts";
import { scratchFile } from "../bench/support.ts";
import { peerProgram } from "./install.ts";

const BLOCK_TOKENS = 64;

/** Agents whose contexts grow and are sometimes compacted, with subagents that are awaited or left running. */
function drawSession(seed: number) {
  const random = seededRandom(seed);
  const below = (limit: number) => Math.floor(random() * limit);
  let lastId = 2;
  function drawAgent(startS: number, turns: number, isMain: boolean) {
    const requests: object[] = [];
    let [t, ids] = [startS, [1, 2]];
    for (let turn = 0; turn < turns; turn++) {
      ids = [...(below(6) === 0 ? ids.slice(0, 2) : ids), ...Array.from({ length: 1 + below(3) }, () => ++lastId)];
      const api_time = 1 + 4 * random();
      const lengths = { in: BLOCK_TOKENS * ids.length + below(BLOCK_TOKENS), out: below(50) };
      requests.push({ t, type: below(2) ? "s" : "n", model: "m", ...lengths, hash_ids: ids, api_time });
      t += api_time + random();
      for (let count = isMain ? below(3) : 0; count > 0; count--) {
        const labels = { agent_id: `a${lastId}`, subagent_type: "Explore", status: "completed", models: ["m"] };
        requests.push({ t, type: "subagent", ...labels, requests: drawAgent(t, 1 + below(3), false) });
      }
      t += 12 * random();
    }
    return requests;
  }
  return { id: "s", models: ["m"], block_size: BLOCK_TOKENS, hash_id_scope: "local", requests: drawAgent(0, 8, true) };
}

/** In the peer's form: a list of turns for each agent. It has no delay to compare at a first turn or after a join. */
async function readAsOurs(path: string) {
  const workload = await buildWorkload(await openDataset(path), { form: "text" });
  const steps = workload.stepsAt(0).map((step) => ({ ...step, ...step.request() }));
  const agents: object[][] = [];
  const joined = new Set<number>();
  // A turn may wait for one subagent by way of another that started after it.
  const subagentsIn = (after: number[]): number[] =>
    after.flatMap((earlier) =>
      steps[earlier].agent ? [steps[earlier].agent, ...subagentsIn(steps[earlier].after)] : [],
    );
  for (const { agent = 0, turn, after, delayMs, outputTokens, cacheableTokens } of steps) {
    const others = agent === 0 ? [...new Set(subagentsIn(after))] : [];
    const joins = others.filter((other) => !joined.has(other)).sort((a, b) => a - b);
    for (const other of joins) joined.add(other);
    const delay = turn > 0 && others.length === 0 && { delayMs: expect.closeTo(delayMs, 2) };
    agents[agent] ??= [];
    agents[agent].push({ outputTokens, hitBlocks: cacheableTokens / BLOCK_TOKENS, joins, ...delay });
  }
  return agents;
}

test("AIPerf's loader finds the same turns, joins, think times and prefix hits in Weka sessions", async () => {
  const paths = Array.from({ length: 20 }, (_, seed) => scratchFile(JSON.stringify(drawSession(seed)), "s.json"));
  const script = join(import.meta.dirname, "weka_peer.py");
  const { stdout } = await promisify(execFile)(await peerProgram("aiperf"), [script, ...paths], { maxBuffer: 2 ** 26 });
  const theirs = JSON.parse(stdout.trimEnd().split("\n").at(-1));
  expect(theirs.flat(2).filter(({ joins }) => joins.length > 0).length).toBeGreaterThan(5);
  for (const [at, path] of paths.entries()) expect.soft(theirs[at], path).toMatchObject(await readAsOurs(path));
});
