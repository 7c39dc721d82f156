import { spawn } from "node:child_process";
import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { freePort } from "../../src/bench/run/port.ts";
import type { Command } from "./engine.ts";

export const HOST = "127.0.0.1";
const LONGEST_WAIT_MS = 900_000;
const KEPT_LOG_CHARACTERS = 4000;

/** `stop` ends the processes that it started too. */
export function launch({ program, args, env }: Command) {
  const child = spawn(program, args.map(String), { env: { ...process.env, ...env }, detached: true });
  let log = "";
  child.stderr.on("data", (text) => {
    log = (log + text).slice(-KEPT_LOG_CHARACTERS);
  });
  // Its end is reported by `whileAlive`.
  child.stdin.on("error", () => {});
  const kill = () =>
    child.exitCode === null && child.signalCode === null && process.kill(-(child.pid as number), "SIGKILL");
  process.once("exit", kill);
  const closed = once(child, "close").finally(() => process.off("exit", kill));
  return {
    child,
    /** Rejects, with the end of its log, if the process ends first or seems to hang. */
    async whileAlive<T>(work: Promise<T>): Promise<T> {
      const fail = (how: string) => () => Promise.reject(new Error(`${program} ${how}:\n${log}`));
      const overdue = setTimeout(LONGEST_WAIT_MS, undefined, { ref: false });
      return Promise.race([work, closed.then(fail("ended")), overdue.then(fail("gave no answer in 15 minutes"))]);
    },
    async stop(): Promise<void> {
      kill();
      await closed;
    },
  };
}

export async function launchServer(commandFor: (port: number) => Command) {
  const port = await freePort();
  const { child, whileAlive, stop } = launch(commandFor(port));
  child.stdout.resume();
  const url = `http://${HOST}:${port}`;
  const deadline = performance.now() + LONGEST_WAIT_MS;
  while (!(await fetch(`${url}/health`).catch(() => undefined))?.ok) {
    if (performance.now() > deadline) throw new Error(`It did not start: ${child.spawnargs.join(" ")}`);
    await whileAlive(setTimeout(200));
  }
  return { url, stop };
}
