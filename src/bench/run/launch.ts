// Starts a server from a command, and waits until it is healthy. supervisor.ts sees that it never outlives llmbench.
import { fork } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { dirname } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { stripVTControlCharacters } from "node:util";
import { request } from "undici";
import { InputError } from "../../errors.ts";
import { packagePath } from "../../paths.ts";
import { exemptFromProxy } from "../../proxy.ts";
import { listSecretParts, SECRET_NAME } from "../targets/secrets.ts";
import { printable } from "../words.ts";
import { freePort, isPortFree } from "./port.ts";
import { isHeldByAnother, signalGroup } from "./process-group.ts";

export interface LaunchOptions {
  /** The program and its arguments. No shell reads them. `{port}` is replaced, here and in `env`. */
  command: string[];
  /** Added to llmbench's own environment. */
  env?: Record<string, string>;

  /** For a command whose port is fixed. The default is a free one. */
  port?: number;
  /** Gets the server's stdout and stderr. It is replaced, and its folder is made. */
  logPath: string;
  /** Must answer 200. The default is /health, where any status below 500 will do, since not every server has it. */
  healthPath?: string;
  /** Hidden in the log, as is any variable of the server's environment that is named like a key. */
  secrets?: string[];
  startTimeoutMs: number;
  /** From SIGTERM to SIGKILL. */
  graceMs?: number;
  /** Gives up the start, which then throws the signal's reason. A server that is up is ended only by `stop`. */
  signal?: AbortSignal;
}

export interface ServerExit {
  code: number | null;
  signal: NodeJS.Signals | null;
}

export interface LaunchedServer {
  url: string;
  /** Resolves when the server and its process group have ended, by `stop` or not. It never rejects. */
  exited: Promise<ServerExit>;
  /** False from the moment that the command's own process ends. */
  isRunning(): boolean;
  /** Waits for `exited`, then says how the server ended, and quotes the end of its log. */
  describeExit(): Promise<string>;
  stop(): Promise<void>;
}

export interface SupervisorOrder extends Required<Pick<LaunchOptions, "command" | "logPath" | "secrets" | "graceMs">> {
  env: NodeJS.ProcessEnv;
}
export type SupervisorMessage = { pid?: number; spawnError?: string; dying?: true; exit?: ServerExit };

const PORT_PLACEHOLDER = "{port}";
const DEFAULT_GRACE_MS = 10_000;
/** A shorter value is a setting, as in HF_HUB_DISABLE_IMPLICIT_TOKEN=true. */
const SHORTEST_KEY = 8;
const POLL_MS = 100;
const HEALTH_TIMEOUT_MS = 5000;
const LOG_TAIL = { bytes: 65_536, lines: 10, width: 300 };
const PYTHON_ERROR = /\w(Error|Exception): /;
const SPAWN_ERRORS: Record<string, string> = {
  ENOENT: "there is no such program. Check its name, and PATH",
  EACCES: "it is not an executable file",
};

/** The values of the variables that are named like keys. */
export function listKeysIn(env: NodeJS.ProcessEnv): string[] {
  return Object.entries(env)
    .flatMap(([name, value = ""]) =>
      SECRET_NAME.test(name) && value.length >= SHORTEST_KEY ? listSecretParts(value) : [],
    )
    .filter(Boolean);
}

async function quoteLog(logPath: string): Promise<string> {
  await using file = await open(logPath);
  const position = Math.max(0, (await file.stat()).size - LOG_TAIL.bytes);
  const { buffer, bytesRead } = await file.read({ buffer: Buffer.alloc(LOG_TAIL.bytes), position });
  const lines = stripVTControlCharacters(buffer.toString("utf8", 0, bytesRead))
    .split("\n")
    .map((line) => printable(line, LOG_TAIL.width))
    .filter(Boolean);
  if (lines.length === 0) return "It printed nothing.";
  // vLLM ends with "See root cause above", a hundred lines of traceback after that cause.
  const cause = lines.slice(0, -LOG_TAIL.lines).find((line) => PYTHON_ERROR.test(line));
  return [`Its log, ${logPath}, ends:`, ...(cause ? [cause, "..."] : []), ...lines.slice(-LOG_TAIL.lines)].join("\n  ");
}

/** Undefined where nothing answers. */
async function fetchStatus(url: string, signal?: AbortSignal): Promise<number | undefined> {
  try {
    const { statusCode, body } = await request(url, { reset: true, signal, headersTimeout: HEALTH_TIMEOUT_MS });
    body.on("error", () => {}).destroy();
    return statusCode;
  } catch {
    return undefined;
  }
}

function startSupervisor(order: SupervisorOrder) {
  // In its own session, so that Ctrl-C reaches only llmbench, which still has answers to wait for.
  const supervisor = fork(packagePath("dist/bench/run/supervisor.js"), {
    execArgv: [],
    detached: true,
    stdio: ["ignore", "ignore", "ignore", "ipc"],
  });
  const state: SupervisorMessage = {};
  supervisor.on("message", (message) => Object.assign(state, message)).send(order, () => {});
  const exited = new Promise<ServerExit>((resolve) => {
    const onEnd = () => {
      if (state.pid !== undefined && !state.exit) signalGroup(state.pid, "SIGKILL");
      state.dying = true;
      resolve(state.exit ?? { code: null, signal: "SIGKILL" });
    };
    supervisor.on("close", onEnd).on("error", onEnd);
  });
  async function stop(): Promise<void> {
    supervisor.kill("SIGTERM");
    await exited;
  }
  return { state, exited, stop };
}

async function choosePort({ command, env = {}, port }: LaunchOptions): Promise<number> {
  if (port === undefined) {
    if ([...command, ...Object.values(env)].some((text) => text.includes(PORT_PLACEHOLDER))) return freePort();
    throw new InputError(`The command must say where its port goes, as in --port ${PORT_PLACEHOLDER}.`);
  }
  if (await isPortFree(port)) return port;
  throw new Error(`Another program is listening on port ${port}. Stop it, or use ${PORT_PLACEHOLDER}.`);
}

/** If the server does not become healthy, it is stopped, and the error quotes the end of its log. */
export async function launchServer(options: LaunchOptions): Promise<LaunchedServer> {
  const { logPath, healthPath, startTimeoutMs, signal, graceMs = DEFAULT_GRACE_MS } = options;
  const port = await choosePort(options);
  const withPort = (text: string) => text.replaceAll(PORT_PLACEHOLDER, String(port));
  const command = options.command.map(withPort);
  const env = { ...process.env };
  for (const [name, value] of Object.entries(options.env ?? {})) env[name] = withPort(value);
  const secrets = [...listKeysIn(env), ...(options.secrets ?? [])];
  signal?.throwIfAborted();
  mkdirSync(dirname(logPath), { recursive: true });
  writeFileSync(logPath, "");

  const { state, exited, stop } = startSupervisor({ command, env, logPath, secrets, graceMs });
  const url = `http://127.0.0.1:${port}`;
  exemptFromProxy(url);
  const healthUrl = `${url}${healthPath ?? "/health"}`;
  async function describeExit(when = ""): Promise<string> {
    const { code, signal: killer } = await exited;
    if (state.spawnError !== undefined)
      return `Could not run ${command[0]}: ${SPAWN_ERRORS[state.spawnError] ?? state.spawnError}.`;
    const how = killer ? `was killed by ${killer}` : `exited with status ${code}`;
    const advice = code === 0 && when ? " Its command must stay in the foreground." : "";
    return `The server ${how}${when}.${advice} ${await quoteLog(logPath)}`;
  }
  async function giveUp(cause: string): Promise<never> {
    await stop();
    signal?.throwIfAborted();
    throw new Error(`${cause} ${await quoteLog(logPath)}`);
  }

  const deadlineMs = performance.now() + startTimeoutMs;
  for (; !signal?.aborted; await sleep(POLL_MS)) {
    if (state.dying) throw new Error(await describeExit(" before it was ready"));
    const status = await fetchStatus(healthUrl, signal);
    if (status !== undefined && state.pid !== undefined && !state.dying) {
      if (isHeldByAnother(port, state.pid))
        return giveUp(`Another program than ${command[0]} answers on port ${port}.`);
      if (healthPath === undefined ? status < 500 : status === 200)
        return { url, exited, isRunning: () => !state.dying, describeExit, stop };
    }
    if (performance.now() > deadlineMs) {
      const answer = status === undefined ? "does not answer" : `answers ${status}`;
      return giveUp(`The server was not ready after ${startTimeoutMs / 1000} s: ${healthUrl} ${answer}.`);
    }
  }
  return giveUp("");
}
