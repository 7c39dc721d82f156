import { setTimeout } from "node:timers/promises";
import { type Case, requestsOf, type Speeds, speedsOf } from "./cases.ts";
import { type Engine, type Room, type Running, roomFor, type Setting, timed, warmedUp } from "./engines/engine.ts";

/** OpenMP's threads spin for up to 200 ms after their work. */
const SETTLE_MS = 300;

/** Keeps each engine running, idle, at its latest setting, so that rounds can take turns. */
export class Stable {
  readonly #started = new Map<Engine, { setting: Setting; running: Running }>();
  readonly #room: Room;

  constructor(cases: Case[]) {
    this.#room = roomFor(cases.flatMap(requestsOf));
  }

  async measure(engine: Engine, setting: Setting, work: Case): Promise<Speeds> {
    await setTimeout(SETTLE_MS);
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
