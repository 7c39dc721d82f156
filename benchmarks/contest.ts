// Runs engines on fixed cases, each at its best setting for each figure.
import { type Case, note, type Phase, phasesOf, type Speeds } from "./cases.ts";
import { describeSetting, type Engine, type Setting } from "./engines/engine.ts";
import type { Limits } from "./limits.ts";
import { bestSetting, type Mix } from "./settings.ts";
import { Stable } from "./stable.ts";
import type { Round, Row } from "./table.ts";

const mixOf = ({ batch }: Case, phase: Phase): Mix => ({
  [phase === "prefill" ? "prefill" : batch === 1 ? "single" : "batch"]: 1,
});

/** A shared machine drifts from minute to minute, so each round goes through every engine, and measures the limits. */
async function rowsOf(stable: Stable, engines: Engine[], work: Case, roundCount: number, limits?: Limits) {
  const rows = [];
  for (const phase of phasesOf(work)) {
    const settings: Setting[] = [];
    for (const engine of engines) settings.push(await bestSetting(engine, mixOf(work, phase)));
    rows.push({ phase, settings, name: work.figures[phase] as string, rounds: [] as Round[] });
  }
  for (let round = 0; round < roundCount; round++) {
    const figures = rows.map((): number[] => []);
    const machines = limits ? [limits.measure()] : [];
    for (const [index, engine] of engines.entries()) {
      const bySetting = new Map<Setting, Speeds>();
      for (const [row, { phase, settings }] of rows.entries()) {
        const setting = settings[index] as Setting;
        const speeds = bySetting.get(setting) ?? (await stable.measure(engine, setting, work));
        bySetting.set(setting, speeds);
        figures[row]?.push(speeds[phase]);
      }
      if (limits && index === 0) machines.push(limits.measure());
    }
    for (const [row, { phase, name, rounds }] of rows.entries()) {
      rounds.push({ figures: figures[row] as number[], ...limits?.of(work, phase, machines) });
      note(`${name}: ${JSON.stringify(rounds.at(-1))}`);
    }
  }
  return rows.map(({ name, rounds, settings }) => ({ name, rounds, settings: settings.map(describeSetting) }));
}

export async function contest(engines: Engine[], cases: Case[], roundCount: number, limits?: Limits): Promise<Row[]> {
  const stable = new Stable(cases);
  const rows: Row[] = [];
  for (const work of cases) rows.push(...(await rowsOf(stable, engines, work, roundCount, limits)));
  await stable.stop();
  return rows;
}
