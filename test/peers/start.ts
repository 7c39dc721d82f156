import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { packagePath } from "../../src/paths.ts";
import { type PeerName, peerProgram } from "./install.ts";

/** Starts a server, and waits for a line of its output that matches `ready`. */
export async function startPeer(peer: PeerName, ready: RegExp, script: string, ...args: string[]) {
  const child = spawn(await peerProgram(peer), [packagePath("test/peers", script), ...args], { detached: true });
  const closed = once(child, "close");
  const output: string[] = [];
  const match = await new Promise<RegExpExecArray>((resolve, reject) => {
    for (const input of [child.stdout, child.stderr]) {
      createInterface({ input }).on("line", (line) => {
        output.push(line);
        const found = ready.exec(line);
        if (found) resolve(found);
      });
    }
    closed.then(() => reject(new Error(`${script} ended:\n${output.join("\n")}`)), reject);
  });
  return {
    match,
    /** Ends the processes that it started too. */
    async stop() {
      process.kill(-(child.pid as number), "SIGTERM");
      await closed;
    },
  };
}
