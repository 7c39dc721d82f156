import { onTestFinished } from "vitest";
import { findAndCheck } from "../../../src/bench/targets/check.ts";
import { RemoteTarget } from "../../../src/bench/targets/remote.ts";
import { endpointAt, GENERATION, oneRequest, REQUEST } from "./scripted-server.ts";

/** Finds the server as `stress` does, with its one request to check. `send` then gives the reply to one more. */
export async function reach(url, { endpoint = {}, generation = {}, timeoutMs = 60_000, ...search } = {}) {
  const all = { endpoint: endpointAt(url, endpoint), generation: { ...GENERATION, ...generation }, ...search };
  const { remote, notices } = await findAndCheck(all, timeoutMs, oneRequest);
  const target = await RemoteTarget.open(remote, { keepText: true, inputSource: "workload" });
  onTestFinished(() => target.close());
  const send = async (request = {}, signal = new AbortController().signal) =>
    (await target.prepare({ ...REQUEST, ...request }, signal))();
  return { ...remote, notices, send };
}
