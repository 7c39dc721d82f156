import { sum } from "simple-statistics";
import { grouped } from "../../src/bench/words.ts";
import { type IdsRequest, note, totalSeconds } from "../cases.ts";
import { describeSetting, type Engine, roomFor, type Setting, timed, warmedUp } from "../engines/engine.ts";
import { sampleRequests } from "../requests.ts";
import { bestSetting } from "../settings.ts";
import type { Row } from "../table.ts";
import { engineNames, type Section } from "./section.ts";

async function secondsFor(engine: Engine, setting: Setting, requests: IdsRequest[]): Promise<number> {
  if (engine.measureTogether) return engine.measureTogether(setting, requests);
  const running = await warmedUp(engine, setting, roomFor(requests));
  return totalSeconds(await timed(running, requests).finally(running.stop));
}

/** Output tokens a second, with all of the requests sent at once. It takes minutes, so there is one round. */
export async function conversationRow(engines: Engine[], requests: IdsRequest[]): Promise<Row> {
  const mix = {
    prefill: sum(requests.map((each) => each.promptIds.length)),
    batch: sum(requests.map((each) => each.outputTokens)),
  };
  const metrics: number[] = [];
  const settings: string[] = [];
  for (const engine of engines) {
    const setting = await bestSetting(engine, mix);
    metrics.push(mix.batch / (await secondsFor(engine, setting, requests)));
    settings.push(describeSetting(setting));
    note(`${engine.name}: conversations: ${metrics.at(-1)?.toFixed(1)}`);
  }
  return { name: `${requests.length} conversations`, rounds: [{ metrics }], settings };
}

export const conversations: Section = async ({ subject, dataset, numPrompts, engines }) => {
  const requests = await sampleRequests(subject.folder, dataset, numPrompts);
  const total = (of: (request: IdsRequest) => number) => grouped(sum(requests.map(of)));
  const entrants = await engines();
  return {
    title: `${subject.name}, output tokens a second`,
    columns: engineNames(entrants),
    rows: [await conversationRow(entrants, requests)],
    better: "higher",
    notes: [
      `${total((each) => each.promptIds.length)} prompt and ${total((each) => each.outputTokens)} output tokens.`,
    ],
  };
};
