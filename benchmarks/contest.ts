// Runs engines on fixed cases, each at its best setting.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { CASES, type Case, note, type Phase, phasesOf, requestsOf, type Speeds, speedsOf } from "./cases.ts";
import {
  describeSetting,
  type Engine,
  type Room,
  type Running,
  roomFor,
  type Setting,
  timed,
  warmedUp,
} from "./engines/engine.ts";
import type { Limits } from "./limits.ts";
import { outputPath } from "./output.ts";
import type { Row } from "./table.ts";

/** Keeps each engine running, idle, at its latest setting, so that rounds can take turns. */
class Stable {
  readonly #started = new Map<Engine, { setting: Setting; running: Running }>();
  readonly #room: Room;

  constructor(cases: Case[]) {
    this.#room = roomFor(cases.flatMap(requestsOf));
  }

  async measure(engine: Engine, setting: Setting, work: Case): Promise<Speeds> {
    if (engine.measureCase) return engine.measureCase(setting, work);
    let started = this.#started.get(engine);
    if (started?.setting !== setting) {
      await started?.running.stop();
      started = { setting, running: await warmedUp(engine, setting, this.#room) };
      this.#started.set(engine, started);
    }
    return speedsOf(work, await timed(started.running, requestsOf(work)));
  }

  async stop(): Promise<void> {
    for (const { running } of this.#started.values()) await running.stop();
  }
}

/** The speed of each setting on each of CASES. A batch is tried at a quarter of its lengths. */
async function tryAll(engine: Engine): Promise<number[][]> {
  const trials = CASES.map((work) => (work.batch > 1 ? { ...work, input: 32, output: 32 } : work));
  const speeds: number[][] = [];
  for (const setting of engine.settings) {
    const stable = new Stable(trials);
    const own: number[] = [];
    for (const work of trials) own.push((await stable.measure(engine, setting, work))[phasesOf(work)[0] as Phase]);
    await stable.stop();
    note(`${engine.name} with ${describeSetting(setting)}: ${own.map((speed) => speed.toFixed(1)).join(", ")}`);
    speeds.push(own);
  }
  return speeds;
}

/** Its fastest setting on the one of CASES that `work` is most like. The search is saved, for each processor. */
export async function bestSetting(engine: Engine, work: Case): Promise<Setting> {
  if (engine.settings.length === 1) return engine.settings[0] as Setting;
  const file = outputPath("settings.json");
  const saved: Record<string, number[][]> = existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : {};
  const key = [cpus()[0]?.model, engine.name, ...engine.settings.map(describeSetting)].join("; ");
  saved[key] ??= await tryAll(engine);
  writeFileSync(file, JSON.stringify(saved, null, 2));
  const like = CASES.findIndex((each) => each.batch === work.batch && phasesOf(each)[0] === phasesOf(work)[0]);
  const speeds = saved[key].map((own) => own[like] as number);
  return engine.settings[speeds.indexOf(Math.max(...speeds))] as Setting;
}

/** A shared machine drifts from minute to minute, so each round goes through every engine, and measures the limits. */
export async function contest(engines: Engine[], cases: Case[], roundCount: number, limits?: Limits): Promise<Row[]> {
  const stable = new Stable(cases);
  const rows: Row[] = [];
  for (const work of cases) {
    const settings: Setting[] = [];
    for (const engine of engines) settings.push(await bestSetting(engine, work));
    const own = phasesOf(work).map((phase) => ({
      phase,
      name: work.figures[phase] as string,
      settings: settings.map(describeSetting),
      rounds: [] as Row["rounds"],
    }));
    for (let round = 0; round < roundCount; round++) {
      const speeds: Speeds[] = [];
      const machines = [];
      for (const [index, engine] of engines.entries()) {
        if (index === 0) machines.push(limits?.measure());
        speeds.push(await stable.measure(engine, settings[index] as Setting, work));
        if (index === 0) machines.push(limits?.measure());
      }
      for (const { phase, name, rounds } of own) {
        const shares = limits?.of(
          work,
          phase,
          machines.flatMap((machine) => machine ?? []),
        );
        rounds.push({ figures: speeds.map((each) => each[phase]), ...shares });
        note(`${name}: ${JSON.stringify(rounds.at(-1))}`);
      }
    }
    rows.push(...own);
  }
  await stable.stop();
  return rows;
}
