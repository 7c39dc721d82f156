import { execFile, type SpawnOptions } from "node:child_process";
import { promisify } from "node:util";
import { packagePath } from "../../src/paths.ts";
import { type PeerName, peerProgram } from "./install.ts";

/** Once installed, a peer has no need of the network. */
const OFFLINE = { HF_HUB_OFFLINE: "1", DO_NOT_TRACK: "1" };
/** Without their compiled files, the larger peers take a minute to start, each time. */
const CACHED = { PYTHONDONTWRITEBYTECODE: "" };
export const PEER_ENV = { ...process.env, ...OFFLINE, ...CACHED };

/** Runs a peer's program to its end, and gives what it printed. If it fails, the error carries its output. */
export async function runPeer(
  peer: PeerName,
  program: string,
  args: string[],
  { cwd, env }: SpawnOptions = {},
): Promise<string> {
  const options = { cwd, env: { ...PEER_ENV, ...env }, maxBuffer: 2 ** 26, timeout: 600_000 };
  const { stdout } = await promisify(execFile)(await peerProgram(peer, program), args, options).catch((error) => {
    throw new Error(`${error.message}\n${error.stdout}`);
  });
  return stdout;
}

/** Runs `PEER_peer.py` of this folder, which prints JSON. */
export async function askPeer(peer: PeerName, ...args: string[]) {
  return JSON.parse(await runPeer(peer, "python", [packagePath("test/peers", `${peer}_peer.py`), ...args]));
}
