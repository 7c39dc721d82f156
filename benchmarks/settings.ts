// Finds each engine's fastest setting.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { sum } from "simple-statistics";
import { BATCH, note, PREFILL } from "./cases.ts";
import { EnginePool } from "./engine-pool.ts";
import { describeSetting, type Engine, type Setting } from "./engines/engine.ts";
import { outputPath } from "./output.ts";

/** Tokens of prompts, of answers alone, and of answers in a batch. */
export type Mix = Partial<Record<"prefill" | "single" | "batch", number>>;
type Trial = Required<Mix>;

const ALONE = { ...PREFILL, output: 16 };
const TOGETHER = { ...BATCH, input: 16, output: 16 };

/** Tokens a second. */
async function runTrial(engine: Engine, setting: Setting): Promise<Trial> {
  const pool = new EnginePool([ALONE, TOGETHER]);
  const { prefill, decode: single } = await pool.measure(engine, setting, ALONE);
  const trial = { prefill, single, batch: (await pool.measure(engine, setting, TOGETHER)).decode };
  await pool.stop();
  note(`${engine.name} with ${describeSetting(setting)}: ${JSON.stringify(trial)}`);
  return trial;
}

/** Finds the setting that would finish `mix` soonest. Trials are saved for each processor and model. */
export async function bestSetting(engine: Engine, mix: Mix): Promise<Setting> {
  if (engine.settings.length === 1) return engine.settings[0] as Setting;
  const file = outputPath("trials.json");
  const saved: Record<string, Trial> = existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : {};
  const seconds: number[] = [];
  for (const setting of engine.settings) {
    const key = JSON.stringify([cpus()[0]?.model, engine.model, engine.name, setting]);
    const trial = saved[key] ?? (await runTrial(engine, setting));
    saved[key] = trial;
    writeFileSync(file, JSON.stringify(saved, null, 2));
    seconds.push(sum(Object.entries(mix).map(([kind, tokens]) => tokens / trial[kind as keyof Mix])));
  }
  return engine.settings[seconds.indexOf(Math.min(...seconds))] as Setting;
}
