import { setTimeout } from "node:timers/promises";
import { type Case, computeSpeeds, makeRequests, type Speeds } from "./cases.ts";
import { type Capacity, type Engine, type Running, roomFor, type Setting, timed, warmedUp } from "./engines/engine.ts";

/** OpenMP's threads spin for up to 200 ms after their work. */
const SETTLE_MS = 300;

/** Keeps each engine running, idle, at its latest setting, so that rounds can take turns. */
export class EnginePool {
  readonly #started = new Map<Engine, { setting: Setting; running: Running }>();
  readonly #capacity: Capacity;

  constructor(cases: Case[]) {
    this.#capacity = roomFor(cases.flatMap(makeRequests));
  }

  async measure(engine: Engine, setting: Setting, work: Case): Promise<Speeds> {
    await setTimeout(SETTLE_MS);
    if (engine.measureCase) return engine.measureCase(setting, work);
    let started = this.#started.get(engine);
    if (started?.setting !== setting) {
      await started?.running.stop();
      started = { setting, running: await warmedUp(engine, setting, this.#capacity) };
      this.#started.set(engine, started);
    }
    return computeSpeeds(work, await timed(started.running, makeRequests(work)));
  }

  async stop(): Promise<void> {
    for (const { running } of this.#started.values()) await running.stop();
  }
}
