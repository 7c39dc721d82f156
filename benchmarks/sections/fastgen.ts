// DeepSpeed-FastGen's effective throughput: requests a second that meet a limit on the first token and on the pace.
import type { RequestRecord } from "../../src/bench/record.ts";
import { fastGenSpeed, PROMPT_TOKENS_PER_S } from "../../src/bench/report/slo.ts";
import { type IdsRequest, note, PREFILL, randomRequest, SINGLE, type Timing, totalSeconds } from "../cases.ts";
import { describeSetting, type Engine, roomFor, timed, warmedUp } from "../engines/engine.ts";
import { limitsOf } from "../limits.ts";
import { sampleRequests } from "../requests.ts";
import { bestSetting } from "../settings.ts";
import { formatNumber } from "../table.ts";
import { engineNames, type Section } from "./section.ts";

/**
 * The publication asks for 512 prompt tokens and 4 output tokens a second, of Llama-2-70B on four A100s. Their 1,248
 * TFLOP/s allow 9,043 of the first, and their 8,156 GB/s allow 59 of the second. The same shares are asked here.
 */
const SHARES = { prompt: 512 / 9043, output: 4 / 59 };
const SHAPE = "random:in=1200~360,out=60~18";
const REQUESTS = 12;
const STEP_TOKENS = [256, 128, 96, 64, 48, 32, 16];

interface Pace {
  prompt: number;
  output: number;
}

function passing(requests: IdsRequest[], timings: Timing[], pace: Pace): number {
  return timings.filter(({ sentMs, tokenTimesMs }, index) => {
    const inputTokens = ((requests[index] as IdsRequest).promptIds.length * PROMPT_TOKENS_PER_S) / pace.prompt;
    return fastGenSpeed({ dueMs: sentMs, chunksMs: tokenTimesMs, inputTokens } as RequestRecord) > pace.output;
  }).length;
}

/** One client first. Then, from the largest step that its speed allows, smaller steps and more clients while they help. */
async function findPeak(engine: Engine, shapes: IdsRequest[], pace: Pace) {
  const setting = await bestSetting(engine, { prefill: 1200, single: 60 });
  async function measure(clients: number, stepTokens?: number) {
    const requests = shapes.map((each) => randomRequest(each.promptIds.length, each.outputTokens));
    const running = await warmedUp(engine, setting, {
      ...roomFor(requests, clients),
      ...(stepTokens && { stepTokens }),
    });
    const timings = await timed(running, requests, clients).finally(running.stop);
    const passed = passing(requests, timings, pace);
    const how = describeSetting({ ...setting, clients, ...(stepTokens && { stepTokens }), passed });
    const point = { rate: passed / totalSeconds(timings), passed, how, stepTokens, timings };
    note(`${engine.name}: ${formatNumber(point.rate)} requests a second with ${how}`);
    return point;
  }

  const alone = await measure(1);
  if (!engine.splitsPrompts) return alone;
  const promptMs = alone.timings.reduce((sum, each) => sum + (each.tokenTimesMs[0] as number) - each.sentMs, 0);
  const promptTokens = shapes.reduce((sum, each) => sum + each.promptIds.length, 0);
  const [largest = 16, ...smaller] = STEP_TOKENS.filter((step) => step < (800 * promptTokens) / promptMs / pace.output);
  let best = await measure(4, largest);
  for (const step of smaller) {
    if (best.passed === REQUESTS) break;
    const next = await measure(4, step);
    if (next.rate <= best.rate && best.passed > 0) break;
    best = next;
  }
  const other = await measure(best.passed === REQUESTS ? 8 : 2, best.stepTokens);
  return [alone, best, other].reduce((peak, point) => (point.rate > peak.rate ? point : peak));
}

export const fastgen: Section = async ({ subject, engines }) => {
  const limits = await limitsOf(subject);
  const machines = [limits.measure(), limits.measure()];
  const pace = {
    prompt: SHARES.prompt * limits.of(PREFILL, "prefill", machines).floatLimit,
    output: SHARES.output * limits.of(SINGLE, "decode", machines).floatLimit,
  };
  const limitsText = `The limits are ${formatNumber(pace.prompt)} prompt and ${formatNumber(pace.output)} output tokens a second.`;
  note(limitsText);
  const shapes = await sampleRequests(subject.folder, SHAPE, REQUESTS);
  const entrants = await engines();
  const peaks = [];
  for (const engine of entrants) peaks.push(await findPeak(engine, shapes, pace));
  const rounds = [{ metrics: peaks.map(({ rate }) => 60 * rate) }];
  return {
    title: `${subject.name}, requests a minute`,
    columns: engineNames(entrants),
    rows: [{ name: "FastGen effective throughput", rounds, settings: peaks.map(({ how }) => how) }],
    better: "higher",
    notes: [limitsText],
  };
};
