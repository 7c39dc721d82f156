// Runs engines on fixed cases, each at its best setting for each metric.
import { type Case, listPhases, note, type Phase, type Speeds } from "./cases.ts";
import { EnginePool } from "./engine-pool.ts";
import { describeSetting, type Engine, type Setting } from "./engines/engine.ts";
import type { Limits } from "./limits.ts";
import { bestSetting, type Mix } from "./settings.ts";
import type { Round, Row } from "./table.ts";

const tokenMix = ({ batch }: Case, phase: Phase): Mix => ({
  [phase === "prefill" ? "prefill" : batch === 1 ? "single" : "batch"]: 1,
});

/** A shared machine drifts from minute to minute, so each round goes through every engine, and measures the limits. */
async function rowsOf(pool: EnginePool, engines: Engine[], work: Case, roundCount: number, limits?: Limits) {
  const rows = [];
  for (const phase of listPhases(work)) {
    const settings: Setting[] = [];
    for (const engine of engines) settings.push(await bestSetting(engine, tokenMix(work, phase)));
    rows.push({ phase, settings, name: work.metrics[phase] as string, rounds: [] as Round[] });
  }
  for (let round = 0; round < roundCount; round++) {
    const metrics = rows.map((): number[] => []);
    const machines = limits ? [limits.measure()] : [];
    for (const [index, engine] of engines.entries()) {
      const bySetting = new Map<Setting, Speeds>();
      for (const [row, { phase, settings }] of rows.entries()) {
        const setting = settings[index] as Setting;
        const speeds = bySetting.get(setting) ?? (await pool.measure(engine, setting, work));
        bySetting.set(setting, speeds);
        metrics[row]?.push(speeds[phase]);
      }
      if (limits && index === 0) machines.push(limits.measure());
    }
    for (const [row, { phase, name, rounds }] of rows.entries()) {
      rounds.push({ metrics: metrics[row] as number[], ...limits?.of(work, phase, machines) });
      note(`${name}: ${JSON.stringify(rounds.at(-1))}`);
    }
  }
  return rows.map(({ name, rounds, settings }) => ({ name, rounds, settings: settings.map(describeSetting) }));
}

export async function contest(engines: Engine[], cases: Case[], roundCount: number, limits?: Limits): Promise<Row[]> {
  const pool = new EnginePool(cases);
  const rows: Row[] = [];
  for (const work of cases) rows.push(...(await rowsOf(pool, engines, work, roundCount, limits)));
  await pool.stop();
  return rows;
}
