// A process between llmbench and a server that it starts. It writes the server's log, and stops the server's process
// group when its channel to llmbench closes. The kernel closes that channel however llmbench ends, even by SIGKILL.
import { spawn } from "node:child_process";
import { createWriteStream } from "node:fs";
import { createInterface } from "node:readline";
import { secretHider } from "../targets/secrets.ts";
import type { ServerExit, SupervisorMessage, SupervisorOrder } from "./launch.ts";
import { signalGroup } from "./process-group.ts";

/** A process that has left the group may hold the pipes open for ever. */
const DRAIN_MS = 1000;

/** Aborted once, since a second SIGTERM makes many servers skip their own clean-up. */
const stopping = new AbortController();
for (const event of ["disconnect", "SIGTERM", "SIGINT", "SIGHUP"]) process.on(event, () => stopping.abort());

function tell(message: SupervisorMessage, then = () => {}): void {
  process.send?.(message, then);
}

function supervise({ command: [program = "", ...args], env, logPath, secrets, graceMs }: SupervisorOrder): void {
  const server = spawn(program, args, { env, detached: true, stdio: ["ignore", "pipe", "pipe"] });
  const { pid } = server;
  if (pid === undefined) {
    server.on("error", ({ code }: NodeJS.ErrnoException) => tell({ spawnError: code ?? "" }, () => process.exit()));
    return;
  }
  process.on("exit", () => signalGroup(pid, "SIGKILL"));
  tell({ pid });

  // A full disk must not stop the server.
  const log = createWriteStream(logPath, { flags: "a" }).on("error", () => {});
  const hide = secretHider(secrets);
  for (const input of [server.stdout, server.stderr])
    createInterface({ input, crlfDelay: Infinity }).on("line", (line) => log.write(`${hide(line)}\n`));

  let exit: ServerExit = { code: null, signal: "SIGKILL" };
  const finish = () => log.end(() => tell({ exit }, () => process.exit()));
  function stop(): void {
    signalGroup(pid as number, "SIGTERM");
    setTimeout(() => {
      signalGroup(pid as number, "SIGKILL");
      setTimeout(finish, DRAIN_MS);
    }, graceMs);
  }
  if (stopping.signal.aborted) stop();
  else stopping.signal.onabort = stop;
  server.on("close", finish).on("exit", (code, signal) => {
    exit = { code, signal };
    tell({ dying: true });
    stopping.abort();
  });
}

process.once("message", supervise);
