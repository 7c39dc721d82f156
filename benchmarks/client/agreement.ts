import { extent, median } from "simple-statistics";
import { grouped } from "../../src/bench/words.ts";
import { type Outcome, TOKENIZER } from "./outcome.ts";
import { type Load, type Measured, TOOLS } from "./tools.ts";

const ROUNDS = 3;
const METRICS = { ttftP50: "Median TTFT", tpotP50: "Median TPOT", outputTokensPerS: "Output tokens/s" };
/** Three rounds can fall close together by chance. */
const LEAST_NOISE = 0.05;

/** Takes turns with `vllm bench serve` on a real server. It uses completions, where no role-only event comes first. */
export async function agreement(url: string): Promise<Outcome> {
  const { data } = (await (await fetch(`${url}/v1/models`)).json()) as { data: [{ id: string }] };
  const sizes = { streams: 4, requests: 16, inputTokens: 64, outputTokens: 32 };
  const load: Load = { url, model: data[0].id, tokenizer: TOKENIZER, route: "completions", ...sizes };
  const [ours, theirs]: [Measured[], Measured[]] = [[], []];
  await TOOLS.llmbench({ ...load, requests: load.streams });
  for (let round = 0; round < ROUNDS; round++) {
    ours.push(await TOOLS.llmbench(load));
    theirs.push(await TOOLS.vllm(load));
  }
  const rows = (Object.keys(METRICS) as (keyof typeof METRICS)[]).map((metric) => {
    const [a, b] = [ours, theirs].map((runs) => runs.map((each) => each[metric])) as [number[], number[]];
    const noise = Math.max(
      LEAST_NOISE,
      ...[a, b].map((each) => (Math.max(...each) - Math.min(...each)) / median(each)),
    );
    const difference = median(a) / median(b) - 1;
    const [ourCell, theirCell] = [a, b].map(
      (each) =>
        `${grouped(median(each), 1)} (${extent(each)
          .map((end) => grouped(end, 1))
          .join(" to ")})`,
    );
    return {
      cells: [METRICS[metric], ourCell as string, theirCell as string, `${grouped(100 * difference, 1)}%`],
      check: {
        target: `${METRICS[metric]} agrees within ${grouped(100 * noise)}%`,
        met: Math.abs(difference) <= noise,
      },
    };
  });
  const met = [...ours, ...theirs].every(({ completed }) => completed === load.requests);
  return {
    table: [["Metric", "llmbench", "vllm bench serve", "Difference"], ...rows.map(({ cells }) => cells)],
    checks: [{ target: "Every request completes", met }, ...rows.map(({ check }) => check)],
  };
}
