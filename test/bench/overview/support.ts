import { randomUUID } from "node:crypto";
import { buildReport } from "../../../src/bench/report/report.ts";
import type { JsonResult } from "../../../src/bench/saved/run-result.ts";
import { type Batcher, type Load, runOnBatcher } from "../simulated-runs.ts";

/** A run against a simulated server, as `--json` saves it. `settings` replace the usual ones. */
export function simulatedResult(server: Batcher, load: Load, settings: object = {}, seed = 0): JsonResult {
  const records = runOnBatcher(load, server, seed);
  return {
    ...buildReport(records, { maxErrorRate: 0 }),
    run: { ...records[0].run, id: randomUUID(), originMs: Date.UTC(2026, 0, 1) },
    settings: {
      url: "http://gpu:8000/v1/chat/completions",
      model: "m",
      dataset: `random:in=${load.input},out=${load.output}`,
      numPrompts: load.count,
      ...settings,
    },
    environment: {},
  };
}

/** Eight servers with long labels, each at 25 loads. One has suspect runs, and one fails at its highest loads. */
export function simulatedFleet(): JsonResult[] {
  return Array.from({ length: 200 }, (_, at) => {
    const [place, step] = [Math.floor(at / 25), at % 25];
    const concurrency = step + Math.round(1.24 ** step);
    const slots = [32, 64, 128, 256][place % 4];
    const server = { stepMs: 6 + 1.5 * place, msPerToken: 0.1 - 0.008 * place, budget: 2048, slots };
    const label = `${place < 4 ? "vllm" : "sglang"}-llama-3.1-70b-instruct-fp8-max-num-seqs-${slots}`;
    const load = { count: 2 * concurrency + 100, concurrency, input: 64, output: 24, spread: 0.3 };
    const result = simulatedResult(server, load, { label }, at);
    if (place === 6 && step > 14)
      return { ...result, verdict: "suspect", findings: [{ code: "short-output", message: "Answers were short." }] };
    if (place === 4 && step > 22)
      return { ...result, verdict: "invalid", findings: [{ code: "errors", message: "http-503: Overloaded." }] };
    return result;
  });
}
