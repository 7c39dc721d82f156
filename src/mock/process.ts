import { fork } from "node:child_process";
import { once } from "node:events";
import { request } from "undici";
import { packagePath } from "../paths.ts";
import { exemptFromProxy } from "../proxy.ts";
import type { MockStats } from "./mock.ts";
import type { MockSettings } from "./settings.ts";

export interface MockProcess {
  url: string;
  /** The `lateness` in the result covers the time since the last call. */
  takeStats(): Promise<MockStats>;
  close(): Promise<void>;
}

/** Starts a mock in its own process, so that the client under test cannot delay it. */
export async function forkMock(settings: Partial<MockSettings>): Promise<MockProcess> {
  const child = fork(packagePath("dist/mock/child.js"), [JSON.stringify(settings)], { execArgv: [] });
  const exited = once(child, "exit");
  const [url] = await Promise.race([once(child, "message"), exited]);
  if (typeof url !== "string") throw new Error("The mock did not start.");
  exemptFromProxy(url);
  return {
    url,
    async takeStats() {
      const { body } = await request(`${url}/stats`, { method: "DELETE", reset: true });
      return (await body.json()) as MockStats;
    },
    async close() {
      child.kill();
      await exited;
    },
  };
}
