import { spawn } from "node:child_process";
import { expect, onTestFinished, vi } from "vitest";
import { freePort } from "../../src/bench/run/port.ts";
import { PEER_ENV } from "./run.ts";

const ENV = { ...PEER_ENV, VLLM_CPU_KVCACHE_SPACE: "1", VLLM_CPU_OMP_THREADS_BIND: "nobind", OMP_NUM_THREADS: "1" };

/** Runs a server for the current test, and gives its URL once it is healthy. */
export async function started([program, ...args]: string[]): Promise<string> {
  const port = await freePort();
  const child = spawn(program, [...args, "--host", "127.0.0.1", "--port", `${port}`], { env: ENV, detached: true });
  let output = "";
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (output += text));
  onTestFinished(() => void (child.exitCode === null && process.kill(-child.pid, "SIGKILL")));
  const url = `http://127.0.0.1:${port}`;
  const isUp = async () => child.exitCode !== null || (await fetch(`${url}/health`).catch(() => undefined))?.ok;
  await vi.waitUntil(isUp, { timeout: 900_000, interval: 250 });
  expect(child.exitCode, output).toBeNull();
  return url;
}
