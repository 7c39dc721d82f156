import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, describe, expect, test, vi } from "vitest";
import { type LaunchOptions, launchServer } from "../../../src/bench/run/launch.ts";
import { freePort } from "../../../src/bench/run/port.ts";
import { packagePath } from "../../../src/paths.ts";

const folder = mkdtempSync(join(tmpdir(), "llmbench-launch-"));
afterAll(() => rmSync(folder, { recursive: true }));
const PATIENT = { timeout: 60_000 };
let logCount = 0;

function standIn(...modes: string[]): LaunchOptions {
  const command = [process.execPath, join(import.meta.dirname, "stand-in-server.mjs"), "{port}", ...modes];
  return { command, logPath: join(folder, "logs", `${logCount++}.log`), startTimeoutMs: 60_000, graceMs: 200 };
}

function readPids({ logPath }: LaunchOptions): Promise<number[]> {
  return vi.waitFor(() => {
    const pids = /pids (\d+) (\d+)/.exec(readFileSync(logPath, "utf8"))?.slice(1) ?? [];
    expect(pids).toHaveLength(2);
    return pids.map(Number);
  }, PATIENT);
}

/** A container's first process may never reap an orphan, which then stays as a zombie. */
function isAlive(pid: number): boolean {
  try {
    return !/\) Z/.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}

const expectGone = (pids: number[]) => vi.waitFor(() => expect(pids.filter(isAlive)).toEqual([]), PATIENT);

describe.skipIf(process.platform !== "linux").concurrent("launchServer", () => {
  test("passes arguments as written, hides secrets in the log, and kills a group that ignores SIGTERM", async () => {
    const options = { ...standIn("stubborn", "$HOME; a b", "key=sk-12345"), secrets: ["sk-12345"] };
    const server = await launchServer(options);
    const pids = await readPids(options);
    expect(pids.filter(isAlive)).toEqual(pids);
    await server.stop();
    await expectGone(pids);
    expect(readFileSync(options.logPath, "utf8")).toContain("args stubborn|$HOME; a b|key=[hidden]\n");
  });

  test("stops the children of a server that dies, and quotes its log", async () => {
    const options = standIn();
    const server = await launchServer(options);
    await fetch(`${server.url}/die`).catch(() => {});
    expect(await server.describeExit()).toMatch(/^The server exited with status 7\. Its log, .*ends:.*\n {2}pids/s);
    expect(server.isRunning()).toBe(false);
    await expectGone(await readPids(options));
  });

  test.for([
    [["no-such-server", "{port}"], /Could not run no-such-server: there is no such program/],
    [["sh", "-c", "echo out of memory; exit 3", "{port}"], /status 3 before it was ready.*\n {2}out of memory$/],
    [
      ["sh", "-c", "echo ValueError: too long; seq 99; exit 1", "{port}"],
      /ends:\s+ValueError: too long\s+\.{3}\s+90\s/,
    ],
    [["sleep", "9"], /must say where its port goes/],
  ] as const)("says why %j did not start", async ([command, message]) => {
    await expect(launchServer({ ...standIn(), command: [...command] })).rejects.toThrow(message);
  });

  test("gives up at the timeout", async () => {
    await expect(launchServer({ ...standIn("loading"), startTimeoutMs: 300 })).rejects.toThrow(/not ready after 0.3 s/);
  });

  test("does not take another program on the port for its server", async () => {
    const options = { ...standIn("silent"), port: await freePort() };
    const refused = expect(launchServer(options)).rejects.toThrow(/Another program than .* answers on port/);
    const pids = await readPids(options);
    const other = createServer((_, response) => response.end()).listen(options.port, "127.0.0.1");
    await refused;
    await expect(launchServer(options)).rejects.toThrow(/Another program is listening/);
    other.close();
    await expectGone(pids);
  });

  test("stops a server whose start is aborted", async () => {
    const controller = new AbortController();
    const options = { ...standIn("loading"), signal: controller.signal };
    const refused = expect(launchServer(options)).rejects.toThrow("enough");
    const pids = await readPids(options);
    controller.abort(new Error("enough"));
    await refused;
    await expectGone(pids);
  });

  test("leaves nothing behind when its caller gets SIGKILL", async () => {
    const options = standIn("stubborn");
    const script = `import(process.argv[1]).then((launch) => launch.launchServer(${JSON.stringify(options)}))`;
    const caller = spawn(process.execPath, ["-e", script, packagePath("dist/bench/run/launch.js")]);
    const pids = await readPids(options);
    caller.kill("SIGKILL");
    await once(caller, "close");
    await expectGone(pids);
  });
});
