import { once } from "node:events";
import type { Command } from "../engines/engine.ts";
import { launch } from "../engines/process.ts";
import { bestSetting } from "../settings.ts";
import type { Round } from "../table.ts";
import { engineNames, type Section } from "./section.ts";

async function secondsToOutput(command: Command): Promise<number> {
  const began = performance.now();
  const { child, whileAlive, stop } = launch(command);
  await whileAlive(once(child.stdout, "data"));
  const seconds = (performance.now() - began) / 1000;
  await stop();
  return seconds;
}

/** The model is already converted, and an unmeasured round leaves its files in memory. */
export const start: Section = async ({ subject, rounds: count, engines }) => {
  const entrants = await engines();
  const rounds: Round[] = [];
  while (rounds.length <= count) {
    const metrics: number[] = [];
    for (const engine of entrants)
      metrics.push(await secondsToOutput(engine.firstToken(await bestSetting(engine, { single: 1 }))));
    rounds.push({ metrics });
  }
  return {
    title: `${subject.name}, seconds`,
    columns: engineNames(entrants),
    rows: [{ name: "Command to first token", rounds: rounds.slice(1) }],
    better: "lower",
  };
};
