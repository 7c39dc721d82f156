// A side of a live comparison, and the two ways to name a server for one: by its URL, or by a command that starts it.
import { setTimeout as sleep } from "node:timers/promises";
import { publicUrl } from "../targets/secrets.ts";
import type { ServerCommand } from "./command-line.ts";
import { parseEndpoint } from "./endpoint.ts";
import { launchServer } from "./launch.ts";
import type { Monitor } from "./monitor.ts";
import type { ServerBenchmarkOptions } from "./options.ts";
import type { Benchmark } from "./run.ts";
import { openServerBenchmark } from "./server.ts";

export interface OpenSide extends Benchmark {
  /** How the server ended, if it was started here and has died. */
  explainFailure?(): Promise<string | undefined>;
}

export interface SideTarget {
  /** For people. It holds no secret. */
  name: string;
  open(monitor: Monitor): Promise<OpenSide>;
}

/** A dying server's connections break a moment before its exit is known. */
const EXIT_WAIT_MS = 500;

export function serverAt(options: ServerBenchmarkOptions): SideTarget {
  return { name: publicUrl(parseEndpoint(options).url), open: (monitor) => openServerBenchmark(options, monitor) };
}

export function serverToStart(
  { name, ...command }: ServerCommand,
  start: { logPath: string; startTimeoutMs: number },
  options: Omit<ServerBenchmarkOptions, "url">,
): SideTarget {
  async function open(monitor: Monitor): Promise<OpenSide> {
    const endWait = monitor.beginWait("Starting the server");
    const server = await launchServer({ ...command, ...start }).finally(endWait);
    try {
      const benchmark = await openServerBenchmark({ ...options, url: server.url }, monitor);
      return {
        ...benchmark,
        async explainFailure() {
          await Promise.race([server.exited, sleep(EXIT_WAIT_MS)]);
          return server.isRunning() ? undefined : server.describeExit();
        },
        close: () => benchmark.close().finally(server.stop),
      };
    } catch (error) {
      await server.stop();
      throw error;
    }
  }
  return { name, open };
}
